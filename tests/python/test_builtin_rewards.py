import pytest

from rollmesh.rewards import builtin

WORKED = "She has 1,000 + 234 = 1,234.\n#### 1,234"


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
    ],
)
def test_gsm8k(completion, answer, strict, lenient):
    assert builtin.gsm8k(completion, answer) == strict
    assert builtin.gsm8k_lenient(completion, answer) == lenient


def test_gsm8k_refuses_an_answer_that_is_no_number():
    with pytest.raises(ValueError, match="is not a number"):
        builtin.gsm8k("#### 1", "Paris")


def test_exact_match_and_regex():
    assert [builtin.exact_match(text, 7) for text in (" 7\n", "7.")] == [1, 0]
    assert [builtin.regex(text, "^<t>.*</t>") for text in ("<t>a\nb</t>", "a")] == [1, 0]
    assert [
        builtin.regex(text, "<a>(.*?)</a>", 7) for text in ("<a>1</a><a> 7</a>", "<a>1</a>")
    ] == [1, 0]


def test_math_verify():
    assert [
        builtin.math_verify(text, r"\frac{1}{2}") for text in (r"\boxed{0.5}", r"\boxed{2}")
    ] == [1, 0]
