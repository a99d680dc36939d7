"""The rewards that a recipe can name without a file. Each has verl's signature and gives 1 or 0."""

import ast
import contextlib
import json
import re
import struct
from decimal import Decimal

NAMES = ("exact_match", "regex", "gsm8k", "gsm8k_lenient", "math_verify")

# A minus sign belongs to the number unless it follows a word or a bracket, as in 10-4.
_NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
# A number in JSON's syntax. The exponent has at most three digits, so that a completion cannot make
# us expand a huge number.
_JSON_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?"


def exact_match(solution_str: str, ground_truth: object) -> float:
    """Scores 1 if the completion, without surrounding whitespace, equals the answer.

    An answer that is a number, a boolean, a list or a dict is compared by value, since a data file
    does not keep its spelling.
    """
    text = solution_str.strip()
    if isinstance(ground_truth, bool):
        return float(text.lower() == str(ground_truth).lower())
    if isinstance(ground_truth, int | float | Decimal):
        values = _read_number(ground_truth), Decimal(str(ground_truth))
        return float(bool(re.fullmatch(_JSON_NUMBER, text)) and Decimal(text) in values)
    if isinstance(ground_truth, list | dict):
        if _parse_literal(text) == ground_truth:
            return 1.0
        if isinstance(ground_truth, list) and len(ground_truth) == 1:
            return exact_match(text, ground_truth[0])
        return 0.0
    return float(text == str(ground_truth).strip())


def regex(solution_str: str, pattern: str, ground_truth: object = None) -> float:
    """Scores 1 if `pattern` matches within the completion.

    If the pattern has groups, the first group of the last match must also equal the answer.
    """
    matches = list(re.finditer(str(pattern), solution_str, re.DOTALL))
    if not matches or not matches[-1].groups():
        return float(bool(matches))
    if ground_truth is None:
        raise ValueError("the pattern has a group, but the row has no answer to compare it with")
    return exact_match(matches[-1].group(1) or "", ground_truth)


def gsm8k(solution_str: str, ground_truth: object) -> float:
    return _last_number_matches(re.findall(rf"####\s*({_NUMBER})", solution_str), ground_truth)


def gsm8k_lenient(solution_str: str, ground_truth: object) -> float:
    return _last_number_matches(re.findall(_NUMBER, solution_str), ground_truth)


def math_verify(solution_str: str, ground_truth: object) -> float:
    from math_verify import parse, verify

    answer = _format_answer(ground_truth)
    return float(verify(parse(answer if "$" in answer else f"${answer}$"), parse(solution_str)))


def _read_number(number: float | Decimal) -> Decimal:
    """Returns the decimal that the data's author wrote. A float32 column turns 0.1 into
    0.10000000149011612."""
    value = Decimal(str(number))
    if not value.is_finite():
        raise ValueError(f"the row's answer is {number}")
    # float32 keeps six significant digits, so try decimals up to that length. Trying longer ones
    # could mistake an exact double for a rounded number.
    if isinstance(number, float) and not number.is_integer() and _as_float32(number) == number:
        shorter = (f"{number:.{digits}g}" for digits in range(1, 7))
        return next(
            (Decimal(each) for each in shorter if _as_float32(float(each)) == number), value
        )
    return value


def _as_float32(number: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", number))[0]
    return rounded


def _parse_literal(text: str) -> object:
    """Parses a JSON or Python literal. Returns None if the text is neither."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return None


def _format_answer(answer: object) -> str:
    """Returns the final answer as text, with numbers in plain digits."""
    if isinstance(answer, list):
        return (
            _format_answer(answer[0])
            if len(answer) == 1
            else f"[{', '.join(map(_format_answer, answer))}]"
        )
    if isinstance(answer, float | Decimal):
        answer = _read_number(answer)
    text = str(answer).rpartition("####")[2].strip()
    return f"{Decimal(text):f}" if re.fullmatch(_JSON_NUMBER, text) else text


def _last_number_matches(numbers: list[str], ground_truth: object) -> float:
    answer = _format_answer(ground_truth)
    if not re.fullmatch(_NUMBER, answer):
        raise ValueError(f"the row's answer, {answer[:80]!r}, is not a number")
    return float(bool(numbers) and _value(numbers[-1]) == _value(answer))


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))
