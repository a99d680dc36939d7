"""One episode of an agent: its attempts, and what it leaves for rewards and for training."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from rollmesh._engine import core
from rollmesh.agents.endpoint import AgentEndpoint
from rollmesh.agents.episode_session import EpisodeRules, EpisodeSession
from rollmesh.agents.history import ModelCall
from rollmesh.data.chat.messages import Messages
from rollmesh.rewards.completion import Completion
from rollmesh.user_code.agent_pool import AgentPool, AgentTask, Outcome
from rollmesh.user_code.protocol import AgentResult, Failure, Interrupted, Score

# An episode is started at most this many times, since other episodes may keep ending its process.
_MOST_ATTEMPTS = 64
_SUSPICIONS_BEFORE_ISOLATION = 2


@dataclasses.dataclass(frozen=True)
class _EndedEpisode:
    """A `FinishedEpisode` that holds nothing."""

    outcome: Score | Failure
    instance: object = None

    def wait(self, seconds: float) -> bool:
        return True

    def release(self) -> None:
        pass


class AgentEpisode:
    """It runs on the endpoint's event loop. Once `result` is set, any thread may read it.

    If another episode ends its process, it starts again with a new key and the same sampling noise,
    and its earlier calls are forgotten.
    """

    def __init__(
        self,
        endpoint: AgentEndpoint,
        pool: AgentPool,
        rules: EpisodeRules,
        open_session: Callable[[], EpisodeSession],
        make_arguments: Callable[[dict[str, str]], dict[str, object]],
        on_end: Callable[[], None],
        *,
        trains: bool,
    ) -> None:
        self._endpoint, self._pool = endpoint, pool
        self._rules, self._open_session = rules, open_session
        self._make_arguments, self._on_end, self._trains = make_arguments, on_end, trains
        self.result: AgentResult | Failure | None = None
        self.calls: list[ModelCall] = []  # those that are trained on, once it has succeeded
        self.restarts = self._suspicions = 0
        self._start()

    def abandon(self) -> None:
        """Ends the episode's session, and ignores what becomes of the agent."""
        if self.result is None:
            self.result = Failure("was abandoned.")
            self._end_session()

    def list_recorded_calls(self) -> list[core.RecordedCall]:
        rewards = self.result.call_rewards if isinstance(self.result, AgentResult) else {}
        return [
            core.RecordedCall(
                call.list_prompt_ids(),
                call.sample,
                call.temperature,
                rewards.get(call.response_id, 0),
            )
            for call in self.calls
        ]

    def describe_calls(self) -> list[dict[str, Any]]:
        """A call's messages are listed only on demand, since they repeat the earlier calls'."""
        rewards = self.result.call_rewards if isinstance(self.result, AgentResult) else {}
        return [
            {"temperature": call.temperature, "list_messages": call.list_conversation}
            | ({"reward": rewards[call.response_id]} if call.response_id in rewards else {})
            for call in self.calls
        ]

    def as_completion(self, number: int) -> Completion:
        """Without a transcript, rewards see the longest conversation from its first answer on."""
        result = self.result
        if not isinstance(result, AgentResult):
            assert result
            return Completion([], "", [], number, episode=_EndedEpisode(result), is_left_out=True)
        transcript = result.transcript
        if isinstance(transcript, list):
            answers, shown = _from_first_answer(transcript), transcript
        elif transcript is None:
            answers = shown = _from_first_answer(self.calls[-1].list_conversation())
        else:
            answers = shown = [{"role": "assistant", "content": transcript}]
        return Completion(
            [token for call in self.calls for token in call.answer_ids],
            "\n".join(str(message.get("content") or "") for message in answers),
            answers,
            number,
            shown,
            turns=2 * len(self.calls),
            episode=_EndedEpisode(result.score),
            is_chat=isinstance(transcript, list),
        )

    def _start(self) -> None:
        self._session = session = self._open_session()
        address, self._end_session = self._endpoint.admit(session)
        client = {"base_url": address, "api_key": session.key, "model": self._rules.model}
        runs_alone = self._suspicions >= _SUSPICIONS_BEFORE_ISOLATION
        session.task = AgentTask(self._make_arguments(client), self._end, runs_alone)
        self._pool.submit(session.task, is_urgent=self.restarts > 0)

    def _end(self, outcome: Outcome) -> None:
        if self.result is not None:
            return
        self._end_session()
        if isinstance(outcome, Interrupted):
            self.restarts += 1
            self._suspicions += outcome.was_running
            if self.restarts < _MOST_ATTEMPTS:
                self._start()
                return
            outcome = Failure(f"lost its process {self.restarts} times.")
        self.result = self._review(outcome) if isinstance(outcome, AgentResult) else outcome
        self._on_end()

    def _review(self, result: AgentResult) -> AgentResult | Failure:
        calls = self._session.calls
        if not calls:
            return Failure("returned without an answer from the model. Call it at `base_url`.")
        # A greedy answer is certain, so it has no gradient. An evaluation scores the same calls.
        sampled = [call for call in calls if not call.asked_for_greedy]
        if not sampled and self._trains:
            return Failure(
                "called the model only at temperature 0, from which nothing can be learnt. Raise "
                "the temperature, or leave it out."
            )
        known = {call.response_id for call in calls}
        for response, reward in result.call_rewards.items():
            if response not in known or not math.isfinite(reward):
                return Failure(
                    f"gave {reward:g} for `{response[:80]}` in `call_rewards`. Give finite "
                    "numbers, each under the `id` of a response of this episode."
                )
        self.calls = sampled or calls
        return result


def _from_first_answer(messages: Messages) -> Messages:
    roles = [message["role"] for message in messages]
    return messages[roles.index("assistant") :] if "assistant" in roles else messages
