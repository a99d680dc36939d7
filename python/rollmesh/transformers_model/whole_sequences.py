"""Runs a module on whole sequences, each in a row of its own, so that no state passes between."""

from collections.abc import Callable

import torch

from rollmesh.transformers_model.batch import Batch
from rollmesh.transformers_model.module import Body

# One call takes sequences for as long as padding adds at most this share to its tokens.
_MAX_PADDING = 0.2


def run_whole_sequences(
    body: Body,
    batch: Batch,
    *,
    together: bool,
    announce: Callable[[torch.Tensor], None] = lambda rows: None,
) -> torch.Tensor:
    """Returns the head's input for each token. Each token's slot must be its row.

    With `together`, sequences of similar length are padded at their ends and run in one call. The
    model is causal, so that needs no mask. `announce` gets the batch's rows of each call before it.
    """
    prefixes = {tuple(each.keys[:-1]) for each in batch.segments}
    sequences = [
        torch.cat([torch.arange(first, first + size) for first, size in each.keys])
        for each in batch.segments
        if tuple(each.keys) not in prefixes
    ]
    calls: list[list[torch.Tensor]] = []
    for rows in sorted(sequences, key=len, reverse=True):
        joined = [*calls[-1], rows] if calls and together else []
        if joined and len(joined) * len(joined[0]) <= (1 + _MAX_PADDING) * sum(map(len, joined)):
            calls[-1] = joined
        else:
            calls.append([rows])

    outputs = []
    places = torch.empty(len(batch.ids), dtype=torch.long)  # of each token's row in `outputs`
    done = 0
    for call in calls:
        # The padding repeats the batch's first token.
        padded = torch.nn.utils.rnn.pad_sequence(call, batch_first=True).to(batch.ids.device)
        announce(padded.flatten())
        outputs.append(body.run(batch.ids[padded])[0].flatten(0, 1))
        for rows in call:
            places[rows] = torch.arange(done, done + len(rows))
            done += padded.shape[1]
    return torch.cat(outputs).index_select(0, places.to(batch.ids.device))
