"""The CPU's kernels for the convolution and the delta rule, beside the reference."""

import pytest
import torch

from kernel_checks import REFERENCE, random
from recurrent_checks import (
    Convolution,
    DeltaRule,
    check_against_reference,
    check_prefill_against_decoding,
)
from rollmesh._engine import core

OPERATIONS = {
    "conv": Convolution(size=32, taps=4),
    "odd conv": Convolution(size=21, taps=2),
    "rule": DeltaRule(key_size=128, value_size=128, group=1),
    "odd rule": DeltaRule(key_size=70, value_size=11, group=3),
}


@pytest.mark.parametrize("variant", ["auto", "portable"])
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_recurrence_is_right_and_has_the_same_bits_in_any_batch(operation, variant):
    kernels = core.open_kernels(torch.device("cpu"), variant)
    check_against_reference(operation, kernels, "cpu")
    check_prefill_against_decoding(operation, kernels, "cpu")


def test_the_gradients_of_many_samples_add_up_in_their_prompts_state():
    """More samples than the backward pass runs at a time."""
    operation, rows = OPERATIONS["odd rule"], slice(80)

    def run(kernels, segments):
        state, grad = torch.ones(2, 1, operation.width), torch.zeros(2, 1, operation.width)
        metadata = kernels.plan_states(segments)
        output = operation.forward(kernels, "cpu", rows, state, metadata)
        with_grad = core.StateWithGrad(state, grad)
        operation.backward(
            kernels, "cpu", rows, random(output.shape, 1), output, with_grad, metadata
        )
        return grad

    samples = [(2 * sample, 2, 0, -1) for sample in range(40)]
    expected = sum(run(REFERENCE, [sample]) for sample in samples)
    torch.testing.assert_close(
        run(core.open_kernels(torch.device("cpu"), "auto"), samples), expected
    )
