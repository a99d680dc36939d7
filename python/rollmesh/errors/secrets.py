"""Finds the secrets in a recipe, and hides them in stored recipes, logs and error messages.

A secret is a value in `args` or in an MCP server's command whose key or shape marks it as one, or
the credentials in any URL.
"""

import json
import re
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

PLACEHOLDER = "<hidden>"
_FREE_SECTIONS = {"args", "mcp"}  # users may put anything into these

# The key patterns below match a key after `_split_words` has turned it into snake_case.
_SECRET_KEY = re.compile(
    r"pass(word|wd|phrase|code)|(^|_)(secrets?|credentials?|creds|authorization|webhook)(_|$)"
    r"|(api|access|auth|private|secret|license|subscription|signing|session|refresh|bearer|service"
    r"|client|app|account|master|hf|hub|openai|anthropic|github|wandb)_?(key|token|secret)s?(_|$)"
    r"|(^|_)(auth|pwd|pat|jwt|bearer|cookies?)$|^pass$|(db|user|smtp|proxy)_pass$"
)
# A key like `api_key_file` or `token_env` describes a secret, and does not hold one.
_DESCRIBING_KEY = re.compile(
    r"^(max|min|num)_|_(env|var|file|path|dir|name|type|len|length|count|size|range)$"
)
# `key` and `token` may name a secret, but also a data column or a tokenizer's token.
_AMBIGUOUS_KEY = re.compile(r"(^|_)(keys?|token)$")
_HARMLESS_KEY = re.compile(
    r"(answer|solution|truth|label|prompt|question|input|output|target|text|column|field|sort|group"
    r"|score|reward|result|cache|primary|eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|think"
    r"|max|min|per|first|last|yes|no)_(keys?|token)$"
)
_PLAIN_WORD = re.compile(r"[a-z_.]{0,20}|[A-Z][a-z]{0,19}|[<\[].*[>\]]|\W+")
_HASH_KEY = re.compile(r"(^|_)(revision|commit|sha|md|hash|digest|checksum|id|answer)$")
_RANDOM_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+]{32,}={0,2}")

# In each pattern below, the group named `secret` matches the text to hide.
_URL_CREDENTIALS = re.compile(r"://(?P<secret>[^\s/?#]+|[^\s/:]*:(?!\d+/)[^\s@]+)@")
_KNOWN_SHAPES = (
    re.compile(
        r"(?<![\w-])(?P<secret>(?:[sr]k[-_]|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|xai-|gsk_"
        r"|AIza)(?=[\w-]*[\dA-Z])[\w-]{12,}|hf_[A-Za-z0-9]{16,}|A[KS]IA[A-Z0-9]{16}"
        r"|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)"
    ),
    re.compile(r"(?:^|[:=]\s*['\"]?)(?:[Bb]earer|Basic(?= \S*[\d=A-Z]))\s+(?P<secret>[\w.~+/=-]+)"),
    re.compile(r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:KEY-----|$))", re.DOTALL),
)
# This matches `key=value` or `key: value` in a query string, connection string, header, command
# line or JSON.
_ASSIGNMENT = re.compile(
    r"(?<![\w-])(?P<key>[\w-]+)(?:\"?\s*[=:]\s*\"?)(?!//)(?=(?P<secret>[^\s&;,#\"']+))"
)
# These names mark a secret only in a URL's query string.
_SECRET_PARAMETER = re.compile(r"^key$|(^|_)(sig|signature)$")
_MIN_SECRET_LENGTH = 4  # hiding a shorter string would also hide ordinary text


def redact(tree: Any) -> Any:
    """Returns a copy of a parsed recipe in which PLACEHOLDER replaces each secret."""
    return _walk(tree, lambda _: None)


class KnownSecrets:
    """The secrets in a tree of settings, for hiding them in text that may quote them."""

    def __init__(self, tree: Any = None) -> None:
        self._spellings: list[str] = []
        self.add(tree)

    def add(self, tree: Any) -> None:
        found: list[str] = []
        _walk(tree, found.append)
        spellings = {
            spelling
            for secret in found
            for spelling in (
                secret,
                repr(secret)[1:-1],
                json.dumps(secret)[1:-1],
                urllib.parse.quote(secret, safe=""),
                urllib.parse.unquote(secret),
            )
            if len(spelling) >= _MIN_SECRET_LENGTH and spelling not in PLACEHOLDER
        }
        self._spellings = sorted({*self._spellings, *spellings}, key=len, reverse=True)

    def hide(self, text: str) -> str:
        """Returns the text without these secrets, and without the credentials of any URL."""
        for spelling in self._spellings:
            text = text.replace(spelling, PLACEHOLDER)
        return hide(text)


def hide(text: str) -> str:
    """Returns the text without the credentials of any URL."""
    return _mask(text, _find_in_urls(text), lambda _: None)


def hide_setting(override: str) -> str:
    """Makes a command-line `key=value` override safe to quote, even if it cannot be parsed."""
    key, equals, value = override.partition("=")
    if equals and any(each in key.split(".") or each in value for each in _FREE_SECTIONS):
        return f"{key}={PLACEHOLDER}"
    return hide(_mask(override, _find_in_text(override), lambda _: None))


def find_placeholders(tree: Any) -> Iterator[str]:
    """Yields the dotted keys of a stored recipe whose secrets `redact` has replaced."""
    for key, text in list_strings(tree):
        if PLACEHOLDER in text:
            is_in_url = any(match["secret"] == PLACEHOLDER for match in _find_in_urls(text))
            if is_in_url or not _FREE_SECTIONS.isdisjoint(key.split(".")):
                yield key


def list_strings(tree: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each string in a parsed recipe, after its dotted key."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from list_strings(value, f"{key}.{name}" if key else name)
    elif isinstance(tree, list):
        for value in tree:
            yield from list_strings(value, key)
    elif isinstance(tree, str):
        yield key, tree


def _walk(value: Any, on_secret: Callable[[str], None], keys: tuple[str, ...] | None = None) -> Any:
    """Returns `value` with its secrets replaced, and calls `on_secret` with each one.

    `keys` is the path from the enclosing free section to `value`, or None outside those.
    """
    if isinstance(value, dict):
        return {
            key: _walk(
                inner,
                on_secret,
                (*keys, str(key)) if keys is not None else () if key in _FREE_SECTIONS else None,
            )
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [
            _walk(inner, on_secret, (before,) if keys == () and _is_flag(before) else keys)
            for before, inner in zip(["", *value], value, strict=False)
        ]
    if keys and _is_secret(keys, value):
        on_secret(str(value))
        # A message may quote only a part of the value, so secrets inside it are recorded too.
        _mask(str(value), _find_in_text(str(value)), on_secret)
        return PLACEHOLDER
    if not isinstance(value, str):
        return value
    return _mask(value, _find_in_urls(value) if keys is None else _find_in_text(value), on_secret)


def _is_flag(word: object) -> bool:
    """Whether a command's word, such as `--api-key`, is the key of the next one."""
    return isinstance(word, str) and bool(re.fullmatch(r"--[\w-]+", word))


def _split_words(key: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)).lower()


def _is_secret(keys: tuple[str, ...], value: object) -> bool:
    if value is None or isinstance(value, bool) or value == "":
        return False
    words = [_split_words(key) for key in keys]
    if any(_SECRET_KEY.search(each) for each in words) and not _DESCRIBING_KEY.search(words[-1]):
        return True
    if _HARMLESS_KEY.search(words[-1]):
        return False
    text = str(value)
    if _AMBIGUOUS_KEY.search(words[-1]):
        if not isinstance(value, str):
            return isinstance(value, int) and len(text) > 6  # too large to be a token id
        is_word = _PLAIN_WORD.fullmatch(text)
        return not is_word or (words[-1].endswith("token") and text[0].isalpha())
    return bool(_RANDOM_VALUE.fullmatch(text)) and not _HASH_KEY.search(words[-1])


def _find_in_urls(text: str) -> Iterator[re.Match[str]]:
    for url in re.finditer(r"://\S+", text):
        yield from _URL_CREDENTIALS.finditer(text, *url.span())
        yield from _find_assignments(text, *url.span())


def _find_in_text(text: str) -> Iterator[re.Match[str]]:
    for pattern in (_URL_CREDENTIALS, *_KNOWN_SHAPES):
        yield from pattern.finditer(text)
    yield from _find_assignments(text, 0, len(text))


def _find_assignments(text: str, start: int, end: int) -> Iterator[re.Match[str]]:
    for match in _ASSIGNMENT.finditer(text, start, end):
        is_in_query = text[match.start() - 1 : match.start()] in ("?", "&")
        is_query_key = is_in_query and _SECRET_PARAMETER.search(_split_words(match["key"]))
        is_scheme = match["secret"].lower() in ("bearer", "basic")
        if not is_scheme and (is_query_key or _is_secret((match["key"],), match["secret"])):
            yield match


def _mask(text: str, matches: Iterator[re.Match[str]], on_secret: Callable[[str], None]) -> str:
    pieces, done = [], 0
    for match in sorted(matches, key=lambda match: match.start("secret")):
        start, end = match.span("secret")
        on_secret(match["secret"])
        if match.re is _URL_CREDENTIALS:
            on_secret(match["secret"].partition(":")[2])  # the password without the user name
        if start >= done:
            pieces += [text[done:start], PLACEHOLDER]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
