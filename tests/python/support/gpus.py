"""The GPUs that the tests in tests/gpu run on."""

import itertools
import os

import torch

# `make emulate` sets the variable, so that it emulates on a machine with GPUs too.
IS_PRETEND = "PRETEND_GPU_CAPABILITY" in os.environ or not torch.cuda.is_available()
WORKERS = 4 if IS_PRETEND else min(torch.cuda.device_count(), 4)

# Triton compiles a kernel anew for each alignment of its sizes, so the models of all tests have
# these, which stay multiples of 16 when `tp` halves them.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2}
EXPERT_SIZES = SIZES | {"moe_intermediate_size": 32}
# The same for a DeepSeek model without experts.
LATENT = SIZES | {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 2,
}


def list_decoding_steps(log):
    """Splits a pretend GPU's log at its replays, and returns each part from one up to the next."""
    starts = [index for index, entry in enumerate(log) if entry.kind == "replay"]
    return [type(log)(log[start:end]) for start, end in itertools.pairwise(starts)]
