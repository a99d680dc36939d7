"""Checks of the recurrent kernels, which the tests of the CPU's and of the GPU's kernels share."""

import torch

from kernel_checks import BFLOAT16, FLOAT32, OTHER_BITS, REFERENCE, random
from rollmesh._engine import core

NONE, SLOTS, KEY_HEADS = -1, 4, 2


class Convolution:
    """`x` is a strided view, as the queries of a fused projection are."""

    def __init__(self, size, taps, dtype=FLOAT32):
        self.size, self.taps, self.dtype, self.width = size, taps, dtype, (taps - 1) * size

    def _operands(self, device, rows):
        x = random((200, KEY_HEADS, self.size + 16), 1, self.dtype)[rows].to(device)
        return x, random((KEY_HEADS * self.size, self.taps), 2).to(device)

    def forward(self, kernels, device, rows, state, metadata):
        x, weight = self._operands(device, rows)
        return kernels.causal_conv(x[..., 16:], weight, state, metadata)

    def backward(self, kernels, device, rows, dy, _output, state, metadata):
        x, weight = self._operands(device, rows)
        dx, weight_grad = torch.zeros_like(x), torch.ones_like(weight)
        params = core.WeightAndBias(weight, weight_grad=weight_grad)
        kernels.causal_conv_backward(dy, x[..., 16:], params, state, metadata, dx[..., 16:])
        return [dx, weight_grad]


class DeltaRule:
    """The first head forgets nearly everything at each token, and the last nearly nothing."""

    dtype = FLOAT32

    def __init__(self, key_size, value_size, group):
        self.key_size, self.value_size, self.group = key_size, value_size, group
        self.width = group * key_size * value_size

    def _operands(self, device, rows):
        heads = KEY_HEADS * self.group
        keys = torch.nn.functional.normalize(random((2, 200, KEY_HEADS, self.key_size), 1), dim=-1)
        inputs = [keys[0, rows], keys[1, rows], random((200, heads, self.value_size), 2)[rows]]
        gates = random((200, KEY_HEADS, 2 * self.group), 3)[rows].to(device).chunk(2, -1)
        params = [torch.linspace(2, -5, heads), random((heads,), 4), *torch.ones(2, heads)]
        params = [each.to(device) for each in params]
        inputs = core.DeltaRuleInputs(*(each.to(device) for each in inputs), *gates)
        return inputs, core.DecayParams(core.WeightAndBias(*params)), params[2:]

    def forward(self, kernels, device, rows, state, metadata):
        return kernels.delta_rule(*self._operands(device, rows)[:2], state, metadata)

    def backward(self, kernels, device, rows, dy, output, state, metadata):
        inputs, params, param_grads = self._operands(device, rows)
        grads = kernels.delta_rule_backward(dy, output, inputs, params, state, metadata)
        return grads.to_list() + param_grads


def make_state(operation, device, seed):
    """Returns a strided view, as a block that keeps several things in one tensor passes."""
    return random((KEY_HEADS, SLOTS, operation.width + 16), seed).to(device)[..., 16:]


def check_against_reference(operation, kernels, device):
    """A prompt continues a saved state and forks to samples, beside a prompt of a single token."""
    segments = [(0, 70, 3, 0), (70, 1, 0, NONE), (71, 9, 0, NONE), (80, 1, NONE, 1), (81, 4, 1, 2)]

    def run(kernels, device):
        rows, metadata = slice(85), kernels.plan_states(segments)
        state, state_grad = make_state(operation, device, 5), make_state(operation, device, 6)
        output = operation.forward(kernels, device, rows, state, metadata)
        dy, with_grad = random(output.shape, 7).to(device), core.StateWithGrad(state, state_grad)
        grads = operation.backward(kernels, device, rows, dy, output, with_grad, metadata)
        return [output, state, state_grad, *grads]

    found = run(kernels, device)
    for each, expected in zip(found, run(REFERENCE, "cpu"), strict=True):
        # The gradient of a fast decay is a small difference of large sums.
        tolerance = (2e-2 if each.dtype == BFLOAT16 else 5e-5) * expected.abs().max().item()
        torch.testing.assert_close(each.cpu(), expected, rtol=0, atol=tolerance)
    assert not found[2].cpu()[:, :3].any(), "a segment must consume the gradient of its final state"


def check_prefill_against_decoding(operation, kernels, device):
    """A sequence is run whole, and then cut into chunks and single tokens that update one slot."""
    state = make_state(operation, device, 5)

    def run(first, segments):
        rows = slice(first, first + sum(segment[1] for segment in segments))
        return operation.forward(kernels, device, rows, state, kernels.plan_states(segments)).cpu()

    whole = run(0, [(0, 40, NONE, 0)])
    parts = [run(0, [(0, 1, NONE, 2), (1, 34, 2, 1)]), run(35, [(0, 2, 1, 1)])]
    parts += [run(token, [(0, 1, 1, 1)]) for token in range(37, 40)]
    assert torch.cat(parts).equal(whole), OTHER_BITS
    assert state.cpu()[:, 1].equal(state.cpu()[:, 0]), OTHER_BITS
