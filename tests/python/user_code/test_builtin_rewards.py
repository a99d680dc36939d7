"""The reward functions that come with Rollmesh."""

import struct
from decimal import Decimal

import pytest

from rollmesh.user_code import builtin_rewards

WORKED = "She has 1,000 + 234 = 1,234.\n#### 1,234"
FLOAT32_TENTH = struct.unpack("f", struct.pack("f", 0.1))[0]


@pytest.mark.parametrize(
    ("completion", "answer", "strict", "lenient"),
    [
        (WORKED, WORKED, 1, 1),
        ("#### $1234.00.", WORKED, 1, 1),
        ("#### 1235", WORKED, 0, 0),
        ("#### -1234", WORKED, 0, 0),
        ("#### 1234.5", WORKED, 0, 0),
        ("#### 1234\n#### 7", WORKED, 0, 0),
        ("#### 1234 in 2 days", WORKED, 1, 0),
        ("So it is 1,234.", 1234, 0, 1),
        ("It is 10-4", "4", 0, 1),
        ("It fell to -4", "-4", 0, 1),
        ("1,2,3", "3", 0, 1),
        ("#### .5", "0.5", 1, 1),
        ("", "0", 0, 0),
        ("#### 0.00001", 1e-5, 1, 1),
        ("#### 10,000,000,000,000,000", 1e16, 1, 1),
        ("#### 1000", "1e3", 1, 1),
        ("#### 0.1", FLOAT32_TENTH, 1, 1),
        ("#### 2", [2.0], 1, 1),
    ],
)
def test_gsm8k_compares_the_final_number(completion, answer, strict, lenient):
    assert builtin_rewards.gsm8k(completion, answer) == strict
    assert builtin_rewards.gsm8k_lenient(completion, answer) == lenient


def test_gsm8k_refuses_an_answer_that_is_no_number():
    with pytest.raises(ValueError, match="is not a number"):
        builtin_rewards.gsm8k("#### 1", "Paris")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (2.0, ["2.0", "2", " 2.00\n"], ["2.", "02", "2.01", "", "nan", "1e999999999"]),
        (2, ["2", "2.0"], ["-2", "2 2"]),
        (1e3, ["1e3", "1000", "1000.0", "1E+3"], ["1e4"]),
        (2**63 + 1, [str(2**63 + 1)], [str(2**63)]),
        (Decimal("2.50"), ["2.5", "2.50"], ["2"]),
        (FLOAT32_TENTH, ["0.1", "0.10000000149011612"], ["0.10000001"]),
        (True, ["true", "True", "TRUE"], ["1", "false"]),
        (1, ["1"], ["True"]),
        ([1.0, 2.5], ["[1, 2.5]", "[1.0,2.5]"], ["1", "[2.5, 1]", "[" * 9999]),
        (["a", "b"], ['["a", "b"]', "['a', 'b']"], ["a"]),
        (["7"], ["7", "['7']"], ["8"]),
        ("007", ["007"], ["7"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_exact_match_compares_numbers_booleans_and_lists_by_value(answer, right, wrong):
    assert [text for text in right + wrong if builtin_rewards.exact_match(text, answer)] == right


def test_exact_match_ignores_outer_spaces_and_regex_takes_the_last_match():
    assert [builtin_rewards.exact_match(text, 7) for text in (" 7\n", "7.")] == [1, 0]
    assert [builtin_rewards.regex(text, "^<t>.*</t>") for text in ("<t>a\nb</t>", "a")] == [1, 0]
    assert [
        builtin_rewards.regex(text, "<a>(.*?)</a>", 7) for text in ("<a>1</a><a> 7</a>", "<a>1</a>")
    ] == [1, 0]


def test_math_verify_accepts_an_equivalent_expression():
    assert [
        builtin_rewards.math_verify(text, r"\frac{1}{2}") for text in (r"\boxed{0.5}", r"\boxed{2}")
    ] == [1, 0]
    assert builtin_rewards.math_verify(r"\boxed{0.00001}", 1e-5) == 1
