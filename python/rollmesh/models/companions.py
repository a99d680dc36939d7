"""Checks that a teacher or a reference can score the tokens of the model that trains."""

from collections.abc import Mapping

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError
from rollmesh.models.pretrained import Pretrained


def check_companion(
    key: str, other: Pretrained, policy: Pretrained, vocab: Mapping[str, int], *, may_lack: bool
) -> None:
    """`key` is the recipe's key for `other`, and `vocab` is the policy's, with any added tokens.
    With `may_lack`, `other` need not have the tokens that follow its own last one."""
    if other.model.scalar_head:
        raise InputError(f"{key} {other.name} is a reward model. Give a language model.")
    tokens, theirs = _by_id(vocab, policy), _by_id(other.load_tokenizer().get_vocab(), other)
    compared = range(max(theirs) + 1) if may_lack else {*tokens, *theirs}
    different = [at for at in compared if tokens.get(at) != theirs.get(at)]
    if not different:
        return
    at = min(different)
    own, their = (repr(each[at]) if at in each else "unused" for each in (tokens, theirs))
    raise InputError(
        f"{key} {other.name} has another vocabulary than {policy.name}: its token {at} is {their}, "
        f"and the model's is {own}. Choose a {key} with the model's tokenizer."
    )


def has_same_tower(other: Pretrained, policy: Pretrained) -> bool:
    """Whether the two models' vision towers have the same weights, to bfloat16's precision."""
    if not other.sees_images:
        return False
    with other.open_weights() as theirs, policy.open_weights() as own:
        shapes = _list_frozen(policy, own)
        return shapes == _list_frozen(other, theirs) and all(
            torch.allclose(own.read(name).float(), theirs.read(name).float(), 2**-7, 1e-7)
            for name in shapes
        )


def _list_frozen(owner: Pretrained, weights: core.StateDict) -> dict[str, list[int]]:
    """Returns the shapes of the tensors that are no part of the language model."""
    model, shapes = owner.model, weights.shapes
    language = {
        *core.match_checkpoint(model, shapes).values(),
        *model.list_stored_names(model.lm_head_name),  # a tied head may be stored too
    }
    language.update(name for name in shapes if name.startswith("mtp."))  # transformers drops them
    return {name: shape for name, shape in shapes.items() if name not in language}


def _by_id(vocab: Mapping[str, int], owner: Pretrained) -> dict[int, str]:
    """Leaves out tokens beyond the embedding, such as an added pad token, which are never used."""
    return {at: token for token, at in vocab.items() if at < owner.model.vocabulary}
