"""A classic environment as the users of verifiers write it."""

import verifiers as vf
from datasets import Dataset


def add(a: int) -> int:
    """Adds one."""
    return a + 1


def score(completion, answer, **kwargs):
    last = completion[-1]
    return len(answer + (last.get("content") or "") + (last.get("reasoning_content") or ""))


class Endless(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        return [vf.UserMessage(content="1")]


def load_environment(has_tools=True):
    rows = Dataset.from_list([{"question": a, "answer": a * int(a)} for a in "12"])
    rubric = vf.Rubric(funcs=[score], weights=[0.5])
    if has_tools:
        return vf.ToolEnv(tools=[add], dataset=rows, eval_dataset=rows.select([1]), rubric=rubric)
    return Endless(dataset=rows, rubric=rubric, sampling_args={"temperature": 1.25})
