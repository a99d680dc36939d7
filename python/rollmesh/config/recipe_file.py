"""Reads a recipe from YAML and `key=value` overrides, and says what is wrong with it."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml
from pydantic_core import ErrorDetails

from rollmesh.config.paths import COMPRESSIONS, ENDINGS, has_wildcard, is_jinja
from rollmesh.config.recipe import Recipe, Settings, Text, list_keys
from rollmesh.errors import InputError, secrets, suggest

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 100

Tree = dict[str, Any]
_Kind = TypeVar("_Kind", bound=Settings)

_FILE_ENDINGS = (*ENDINGS, *COMPRESSIONS, ".xlsx", ".zip", ".jinja", ".jinja2", ".j2")
_FUNCTIONS = ("reward", "tools", "environment")
_KEYS = tuple(key for key, _ in list_keys())
# These hold one text and never a list, so a bracket or a brace at its start is part of the text.
_TEXT_KEYS = {key for key, field in list_keys() if field.annotation == Text | None}
# The values under these keys have no schema, so their types come from how they are written.
_UNTYPED = ("args", "chat_template_kwargs")
_SWITCH_WORDS = ("yes", "no", "on", "off")
# What TRL and verl call our keys, where spelling would not find them.
_PEERS_KEYS = {
    "beta": "loss.kl",
    "bf16": "dtype",
    "epsilon": "loss.clip_low",
    "epsilon_high": "loss.clip_high",
    "kl_loss_coef": "loss.kl",
    "learning_rate": "optimizer.lr",
    "lora_alpha": "lora.alpha",
    "lora_rank": "lora.rank",
    "loss_type": "loss.kind",
    "max_length": "data.max_tokens",
    "r": "lora.rank",
    "loss_agg_mode": "loss.aggregation",
    "lr": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "max_completion_length": "sampling.max_new_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "max_response_length": "sampling.max_new_tokens",
    "max_steps": "steps",
    "n": "batch.samples",
    "num_generations": "batch.samples",
    "num_train_epochs": "epochs",
    "output_dir": "output",
    "per_device_train_batch_size": "batch.rows",
    "reward_funcs": "reward",
    "sampling.max_tokens": "sampling.max_new_tokens",
    "train_batch_size": "batch.rows",
    "train_files": "data.train",
    "val_files": "data.eval",
}


def load_recipe(
    file: str | os.PathLike[str], overrides: Sequence[str] = (), *, to_plan: bool = False
) -> Recipe:
    """Paths in the file are relative to it, and those in overrides to the working directory."""
    path = Path(file)
    tree = read_yaml(path, "recipe")
    tree.setdefault("output", f"runs/{path.stem}")
    _anchor_paths(tree, path.resolve().parent)
    for override in overrides:
        change = _parse_override(override)
        _anchor_paths(change, Path.cwd())
        if change.keys() & {"steps", "epochs"} and None not in change.values():
            tree.update(steps=None, epochs=None)
        _merge(tree, change)
    if not to_plan and (key := next(secrets.find_placeholders(tree), None)):
        raise InputError(
            f"{path}: `{key}` was not stored, since it is a secret. Give it again, such as "
            f"{key}=..."
        )
    if to_plan and isinstance(sizes := tree.get("plan"), dict) and sizes.get("prompt_tokens"):
        tree = _with_stand_ins(tree, sizes.get("completion_tokens"))
    return _validate(Recipe, tree, str(path), [each.partition("=")[0] for each in overrides])


def _with_stand_ins(tree: Tree, completion_tokens: object) -> Tree:
    """For the required keys that a plan from sizes never reads. With no other limit, all answers
    have the length that it gives."""
    filled: Tree = {"data": {"train": "unread"}, "reward": "exact_match"}
    if completion_tokens:
        filled["sampling"] = {"max_new_tokens": completion_tokens}
    _merge(filled, _without_nulls(tree))
    return filled


def read_settings(tree: Tree, place: str) -> Settings:
    """From a program's own values. Paths are relative to the working directory."""
    _anchor_paths(tree, Path.cwd())
    return _validate(Settings, tree, place)


def _validate(kind: type[_Kind], tree: Tree, place: str, overridden: Sequence[str] = ()) -> _Kind:
    def blame(fault: ErrorDetails) -> str:
        key = _name_key(fault)
        is_overridden = any(f"{each}.".startswith(f"{key}.") for each in overridden)
        return "override" if is_overridden and fault["type"] != "value_error" else place

    secrets.remember(tree)
    try:
        return kind.model_validate(_without_nulls(tree))
    except pydantic.ValidationError as error:
        raise InputError(
            "\n".join(f"{blame(fault)}: {_explain(fault, kind)}" for fault in error.errors())
        ) from None


def read_yaml(path: Path, kind: str) -> Tree:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML {kind}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes. Give the path of a YAML {kind}.")
    tree = _parse_yaml(content, str(path))
    if not isinstance(tree, dict):
        raise InputError(
            f"{path} holds no settings. Write `key: value` lines, such as `model: ...`."
        )
    return tree


def _parse_yaml(content: bytes | str, place: str, keys: tuple[str, ...] = ()) -> Any:
    try:
        return _convert(yaml.compose(content, yaml.SafeLoader), iter(range(MAX_VALUES)), keys)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        buffer = (error.problem_mark and error.problem_mark.buffer) or ""
        if space := re.search(r"(:|^ *)\xa0", buffer, re.MULTILINE):
            number = buffer.count("\n", 0, space.end()) + 1
            raise InputError(
                f"{place}, line {number} has a no-break space. Type a plain space in its place."
            ) from None
        # The parser would quote such a value, which may be a secret.
        if "alias" in f"{error.context} {error.problem}":
            raise InputError(f"{place}{line}: a value starts with `*`. Put it in quotes.") from None
        raise InputError(f"{place}{line}: {error.problem}. Correct the YAML there.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{place} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None
    except (RecursionError, StopIteration):
        raise InputError(
            f"{place} has over {MAX_VALUES:,} values, or nests too deeply (over {MAX_DEPTH} "
            "levels). Simplify it."
        ) from None


def _convert(
    node: yaml.Node | None, allowance: Iterator[int], keys: tuple[str, ...], depth: int = 0
) -> Any:
    """Leaves scalars as text, for the schema to convert: YAML's guesses misread `1e-6` and `no`."""
    next(allowance)  # aliases can multiply a small file
    if depth > MAX_DEPTH:
        raise RecursionError
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        items = [_convert(item, allowance, keys, depth + 1) for item in node.value]
        is_token = keys == ("eos_token",) and node.flow_style and len(items) == 1
        return f"[{items[0]}]" if is_token else items
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _read_unquoted(node.value, keys)
    tree: Tree = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key is not a word", problem_mark=key.start_mark)
        if key.value in tree:
            raise yaml.MarkedYAMLError(
                problem=f"`{key.value}` is set twice", problem_mark=key.start_mark
            )
        tree[key.value] = _convert(value, allowance, (*keys, key.value), depth + 1)
    return tree


def _read_unquoted(text: str, keys: tuple[str, ...]) -> Any:
    if keys[:1] == ("chat_template_kwargs",) and text.lower() in _SWITCH_WORDS:
        # A template would take `no` for true, as it does any text.
        raise InputError(f"`{'.'.join(keys)}` is {text}. Write true or false, or put it in quotes.")
    return _guess_type(text) if any(key in _UNTYPED for key in keys) else text


def _guess_type(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False", "TRUE", "FALSE") else text)
    except (RecursionError, ValueError):
        return text


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    place = f"`{secrets.hide_setting(override)}`"
    if not equals or not key:
        raise InputError(f"{place} is not a setting. Write key=value, such as optimizer.lr=1e-5.")
    keys = tuple(key.split("."))
    if len(keys) > MAX_DEPTH:
        raise InputError(f"{place} has over {MAX_DEPTH} parts. Write key=value.")
    # Only a list, a mapping, a quoted string or null is YAML. The rest stays as typed, `#` and all.
    openings = "\"'" if key in _TEXT_KEYS else "\"'[{"
    is_yaml = text in ("", "null") or text[0] in openings
    change = _parse_yaml(text, place, keys) if is_yaml else _read_unquoted(text, keys)
    for part in reversed(keys):
        change = {part: change}
    return dict(change)


def _merge(tree: Tree, change: Tree) -> None:
    for key, value in change.items():
        if key in _FUNCTIONS and isinstance(value, dict) and isinstance(tree.get(key), str):
            tree[key] = {"function": tree[key]}  # so that reward.timeout=5 keeps the function
        if key == "reward" and isinstance(value, dict) and "model" in value:
            value = {"function": None} | value
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value


def _without_nulls(tree: Tree, prefix: str = "") -> Tree:
    """A known key with no value, such as a section that is commented out, takes its default."""
    return {
        key: _without_nulls(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None or prefix + key not in _KEYS
    }


def _anchor_paths(tree: Tree, base: Path) -> None:
    def anchor(text: str) -> str:
        # Not the real path: the files of a hub cache are links to names with no ending.
        return os.path.abspath(base / os.path.expanduser(text))

    def anchor_unless_on_hub(name: str) -> str:
        is_path = (
            name.startswith((".", "~"))
            or name.count("/") > 1
            or name.lower().endswith(_FILE_ENDINGS)
            or has_wildcard(name)
        )
        return anchor(name) if name and (is_path or os.path.exists(base / name)) else name

    def anchor_template(value: str) -> str:
        return value if is_jinja(value) else anchor_unless_on_hub(value)

    def anchor_function(name: str) -> str:
        source, colon, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
        return f"{anchor(source)}{colon}{function}" if source.endswith(".py") else name

    _edit(tree, ["output"], anchor)
    for key in (["model"], ["reward", "model"], ["data", "train"], ["data", "eval"]):
        _edit(tree, key, anchor_unless_on_hub)
    _edit(tree, ["chat_template"], anchor_template)
    for name in _FUNCTIONS:
        _edit(tree, [name], anchor_function)
        _edit(tree, [name, "function"], anchor_function)


def _edit(value: Any, key: Sequence[str], change: Callable[[str], str]) -> Any:
    """Changes each string under the key, in lists too. The schema refuses other shapes later."""
    if isinstance(value, list):
        return [_edit(item, key, change) for item in value]
    if isinstance(value, dict) and key and key[0] in value:
        value[key[0]] = _edit(value[key[0]], key[1:], change)
    return change(value) if isinstance(value, str) and not key else value


def _explain_unknown(key: str) -> str:
    name = key.rpartition(".")[2]
    if key in _KEYS:
        return f"`{key}` is not a key. Nest its parts, each under the one before."
    if ":" in key or "=" in key:
        return f"`{key}` is not a key. Write `key: value`, with a space after the colon."
    ours = _PEERS_KEYS.get(key) or _PEERS_KEYS.get(name)
    namesakes = [ours] if ours else [other for other in _KEYS if other.rpartition(".")[2] == name]
    return f"`{key}` is not a known key. {suggest(key, namesakes or _KEYS)}"


def _name_key(fault: ErrorDetails) -> str:
    return ".".join(part for part in fault["loc"] if isinstance(part, str))


def _explain(fault: ErrorDetails, kind: type[Settings]) -> str:
    key = _name_key(fault)
    match fault["type"]:
        case "extra_forbidden" if key in Recipe.model_fields and kind is not Recipe:
            return f"`{key}` is for recipes alone. Remove it."
        case "extra_forbidden":
            return _explain_unknown(key)
        case "missing":
            return f"`{'data.train' if key == 'data' else key}` is required. Add it."
        case "value_error":
            return str(fault["ctx"]["error"])
        case "model_type":
            keys = [
                other.removeprefix(f"{key}.") for other in _KEYS if other.rpartition(".")[0] == key
            ]
            demand = f"should hold the keys {', '.join(keys)}"
        case "string_type" if isinstance(fault["input"], list):
            demand = "should be one name, not a list"
        case "int_parsing" if key == "workers":
            demand = "should be auto or a number"
        case "path_type":
            demand = "should be one path"
        case _:
            demand = fault["msg"].partition(" ")[2].partition(", unable")[0]
    return f"`{key}` is {secrets.hide(str(fault['input']))[:80] or 'empty'}, but it {demand}."


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e3`, which YAML's rules leave bare and ours read as a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_misread = _guess_type(text) != text or text.lower() in _SWITCH_WORDS
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if is_misread else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_recipe(recipe: Recipe) -> str:
    """YAML with every default filled in, which `load_recipe` reads back to an equal recipe but for
    its secrets."""
    tree = secrets.redact(recipe.model_dump(mode="json"))
    tree["workers"] = tree["workers"] or "auto"
    tree["placement"] = _without_nulls(tree["placement"], "placement.") or "auto"
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
