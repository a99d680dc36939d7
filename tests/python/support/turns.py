"""Reading the turns of a multi-turn sample."""


def split_turns(sample, tokenizer):
    """Returns a completion's texts, which alternate between the model's and the inserted ones."""
    pieces = [[]]
    for token, drawn in zip(sample["completion_ids"], sample["mask"], strict=True):
        if drawn != (len(pieces) % 2 == 1):
            pieces.append([])
        pieces[-1].append(token)
    return [tokenizer.decode(piece) for piece in pieces]
