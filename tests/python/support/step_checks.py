"""Checks of a native family's training steps, against autograd and PEFT and across layouts."""

import copy
import json

import torch

import truth

# The SGD step is so large that rounding the weights barely affects the recovered gradient.
_RATE = 1024
LARGE_STEP = f"optimizer={{name: sgd, lr: {_RATE}, max_grad_norm: 0}}"
# The trainer has more tp ranks than there are KV heads, and a group spans micro-batches.
_MIXED_TRAINER = {
    "workers": list(range(6)),
    "tp": 3,
    "pp": 2,
    "micro_batch_tokens": 48,
    "recompute": True,
}


def assert_gradient_of_autograd(project, run, **settings):
    """Checks a run of one `LARGE_STEP`, and returns autograd's loss and gradient norm."""
    maths = truth.Maths(**settings)
    loss = maths.policy_loss(project.model, maths.prepare(run.samples, lambda _: project.model))
    loss.backward()
    trained = dict(run.model().named_parameters())
    norm = torch.cat([p.grad.flatten() for p in project.model.parameters()]).norm().item()
    for name, start in project.model.named_parameters():
        error = ((start - trained[name]) / _RATE - start.grad).norm()
        # The second term allows for the key projection's bias, whose true gradient is zero.
        assert error < 1e-4 * start.grad.norm() + 1e-7 * norm, name
    return loss.item(), norm


def assert_same_in_mixed_layout(project, workers, run, *settings, generate):
    """Repeats a run with a trainer of tp 3 and pp 2, and with the sampler's layout `generate`."""
    placement = json.dumps({"train": _MIXED_TRAINER, "generate": generate})
    mixed = project.train(*settings, f"placement={placement}", on=workers)
    assert mixed.metrics[0]["logprob_gap"] == 0
    assert mixed.column("completion_ids") == run.column("completion_ids")
    assert truth.relative_error(mixed.change(project.model), run.change(project.model)) < 1e-5


def assert_lora_steps_of_peft(project, run, untrained):
    """Replays a LoRA run of two SGD steps with PEFT, from the adapter of the run `untrained`.

    Returns the names of the weights that PEFT trains.
    """
    import peft

    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    model = peft.PeftModel.from_pretrained(
        copy.deepcopy(project.model), untrained.path / "adapter", is_trainable=True
    )
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    truth.replay(run, model.eval(), torch.optim.SGD(trained.values()))
    return list(trained)
