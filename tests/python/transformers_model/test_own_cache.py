"""The memory that a model's own cache holds."""

import gc

import torch
import transformers

import other_families
from rollmesh.transformers_model.batch import NO_STATE, Batch, Segment
from rollmesh.transformers_model.module import Body
from rollmesh.transformers_model.own_cache import OwnCache
from rollmesh.transformers_model.probes import Probes


def count_cached_values():
    gc.collect()
    caches = [each for each in gc.get_objects() if type(each) is transformers.DynamicCache]
    return sum(
        layer.keys.numel() for each in caches for layer in each.layers if layer.is_initialized
    )


@torch.no_grad()
def test_a_cache_is_freed_once_its_token_slots_are_reused():
    body, ids = Body(other_families.make_model("phi"), "lm_head"), torch.arange(10, 20)
    probes = Probes(body, ids)
    own = OwnCache(body, probes.probe_own_cache(probes.describe_cache(), together=True))

    def run(*pieces):
        """A piece has its first and end positions, its first token slot, and its state slot."""
        segments, positions, slots = [], [], []
        for first, end, base, state in pieces:
            source = state if first else NO_STATE
            segments.append(Segment(len(slots), end - first, [(base, end)], source, state))
            positions += range(first, end)
            slots += range(base + first, base + end)
        return own.run(
            Batch(ids[positions], torch.tensor(positions), torch.tensor(slots), segments)
        )

    before = count_cached_values()
    run((0, 4, 0, 0), (0, 4, 16, 1))
    run((4, 5, 0, 0), (4, 5, 16, 1))
    of_two = count_cached_values() - before
    run((0, 5, 0, 2))
    assert count_cached_values() - before == of_two
    # A state that is still wanted is computed again.
    expected = body.run(ids[None, :6])[0][0, -1:].expand(3, -1)
    torch.testing.assert_close(run((5, 6, 32, 0), (5, 6, 16, 1), (5, 6, 0, 2)), expected)
