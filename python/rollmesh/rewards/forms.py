"""The arguments of a reward function, in verl's form or in TRL's."""

from collections.abc import Iterator, Sequence

from rollmesh.dataset import Dataset, Row
from rollmesh.errors import InputError
from rollmesh.functions.messages import Chat, Request, Signature
from rollmesh.recipe import Reward
from rollmesh.rewards.completion import Completion


def check_arguments(reward: Reward, signature: Signature, data: Dataset) -> None:
    """Refuses a function that needs an argument which these rows cannot give."""
    offered = next(_offer(signature, data, data.rows[0], [Completion([], "", [])])) | reward.args
    for name in signature.required:
        if name not in offered:
            raise InputError(
                f"reward {reward.name} takes `{name}`, but with {data.name} it can "
                f"take {', '.join(offered)}. Rename it, add the column, or set it in `args`."
            )
    if not signature.takes_any and (unknown := reward.args.keys() - signature.names):
        raise InputError(f"reward {reward.name} takes no `{unknown.pop()}`. Remove it from `args`.")
    if signature.is_per_sample and "ground_truth" in signature.required:
        data.require_answers(f"reward {reward.name}")


def make_requests(
    function: int,
    reward: Reward,
    signature: Signature,
    data: Dataset,
    row: Row,
    completions: Sequence[Completion],
) -> Iterator[Request]:
    samples = None if signature.is_per_sample else len(completions)
    for offered in _offer(signature, data, row, completions):
        taken = {
            name: value
            for name, value in offered.items()
            if signature.takes_any or name in signature.names
        }
        yield Request(function, taken | reward.args, samples)


def _offer(
    signature: Signature, data: Dataset, row: Row, completions: Sequence[Completion]
) -> Iterator[dict[str, object]]:
    """What each call for one group could take: verl's form has a call per sample, TRL's one."""
    if signature.is_per_sample:
        for completion in completions:
            yield {
                "data_source": row.values.get("data_source"),
                "solution_str": completion.text,
                "ground_truth": data.answer(row),
                "extra_info": row.values.get("extra_info", row.values),
            }
        return
    is_chat = not isinstance(row.prompt, str)
    yield {name: [row.values.get(name)] * len(completions) for name in data.columns} | {
        "prompts": [row.prompt] * len(completions),
        "completions": [Chat(each.messages) if is_chat else each.text for each in completions],
        "completion_ids": [each.ids for each in completions],
    }
