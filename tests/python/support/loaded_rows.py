"""Loads demonstrations and pairs as a run does, but without weights or workers."""

from rollmesh.config.keywords import read_recipe
from rollmesh.data.examples import load_examples
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.pretrained import Pretrained


def load(model, rows, algorithm="sft", *, held_out=None, batch_rows=1, **data):
    """Returns the held-out data set if there is one, and else the training one."""
    keywords = {"model": model, "algorithm": algorithm, "output": "unused", "data": data}
    keywords |= {"train_data": rows, "eval_data": held_out, "batch": {"rows": batch_rows}}
    recipe = read_recipe(keywords, "test")
    splits = load_examples(recipe, Tokenizer(Pretrained(str(model)), recipe), 1024, trains=True)
    return splits.get("eval", splits["train"])


def list_sequences(rows):
    """Returns the ids of each sequence, and the positions of those that are in the loss."""
    return [
        (
            group.prompt.tokens + sample.tokens,
            [at for at, counts in enumerate(sample.mask, len(group.prompt.tokens)) if counts],
        )
        for row in rows
        for group in row.groups
        for sample in group.samples
    ]
