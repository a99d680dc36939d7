"""The rewards that a recipe can name without a file. Each gives 1 or 0, and has verl's form."""

import re
from decimal import Decimal

NAMES = ("exact_match", "regex", "gsm8k", "gsm8k_lenient", "math_verify")

# A minus sign counts unless it follows a word or a bracket, as in 10-4.
_NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"


def exact_match(solution_str: str, ground_truth: object) -> float:
    if isinstance(ground_truth, float) and ground_truth.is_integer():
        ground_truth = int(ground_truth)  # a column with one fraction makes all its numbers floats
    return float(solution_str.strip() == str(ground_truth).strip())


def regex(solution_str: str, pattern: str, ground_truth: object = None) -> float:
    """With a group, the last match's must be the answer. Without one, any match will do."""
    matches = list(re.finditer(str(pattern), solution_str, re.DOTALL))
    if not matches or not matches[-1].groups():
        return float(bool(matches))
    if ground_truth is None:
        raise ValueError("the pattern has a group, but the row has no answer to compare it with")
    return exact_match(matches[-1].group(1) or "", ground_truth)


def gsm8k(solution_str: str, ground_truth: object) -> float:
    return _ends_on_answer(re.findall(rf"####\s*({_NUMBER})", solution_str), ground_truth)


def gsm8k_lenient(solution_str: str, ground_truth: object) -> float:
    return _ends_on_answer(re.findall(_NUMBER, solution_str), ground_truth)


def math_verify(solution_str: str, ground_truth: object) -> float:
    from math_verify import parse, verify

    answer = str(ground_truth).rpartition("####")[2].strip()
    return float(verify(parse(answer if "$" in answer else f"${answer}$"), parse(solution_str)))


def _ends_on_answer(numbers: list[str], ground_truth: object) -> float:
    answer = str(ground_truth).rpartition("####")[2].strip()
    if not re.fullmatch(_NUMBER, answer):
        raise ValueError(f"the row's answer, {answer[:80]!r}, is not a number")
    return float(bool(numbers) and _value(numbers[-1]) == _value(answer))


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))
