"""The GPU's kernels for the convolution and the delta rule, beside the reference on the CPU."""

import pytest

from kernel_checks import BFLOAT16
from recurrent_checks import (
    Convolution,
    DeltaRule,
    check_against_reference,
    check_prefill_against_decoding,
)

OPERATIONS = [
    pytest.param(Convolution(size=72, taps=4, dtype=BFLOAT16), id="conv"),
    pytest.param(DeltaRule(key_size=12, value_size=20, group=2), id="rule"),
    pytest.param(Convolution(size=384, taps=4), id="wide conv", marks=pytest.mark.hardware),
    pytest.param(DeltaRule(128, 128, group=3), id="wide rule", marks=pytest.mark.hardware),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_recurrence_is_right_and_has_the_same_bits_in_any_batch(kernels, device, operation):
    check_against_reference(operation, kernels, device)
    check_prefill_against_decoding(operation, kernels, device)
