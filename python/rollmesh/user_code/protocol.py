"""The messages between a pool and its processes, which travel over a private socket pair."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

FunctionKind = Literal["reward", "tool", "environment", "agent"]
EnvironmentStyle = Literal["auto", "steps", "tools"]


@dataclass(frozen=True)
class Signature:
    """The keyword parameters of a function, or of an environment's `reset`."""

    names: list[str]
    required: list[str]
    takes_any: bool  # whether it has `**kwargs`


@dataclass(frozen=True)
class PickledFunction:
    """A callable of the user's program, as cloudpickle wrote it."""

    name: str
    pickle: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class LibraryAgent:
    """The built-in agent that plays an environment of another library."""

    library: Literal["openenv", "verifiers"]
    environment: str | PickledFunction
    args: dict[str, Any]

    def __str__(self) -> str:
        return str(self.environment)


@dataclass(frozen=True)
class ProcessSetup:
    """The first message to a process."""

    kind: FunctionKind
    # The functions to load, by their index in the pool.
    functions: dict[int, str | PickledFunction | LibraryAgent]
    path: list[str]  # the process's sys.path
    marks: int = -1  # for an agent, the inherited descriptor of the `RunningMarks`


@dataclass(frozen=True)
class ProcessReady:
    """A process's answer to its ProcessSetup."""

    signatures: dict[int, Signature]
    source_files: list[Path]  # the user's modules that the process has imported


@dataclass
class RewardLog:
    """What one call of a reward has logged. Its methods are the `log_metric` and `log_extra` that
    TRL passes to a reward."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(values)


@dataclass(frozen=True)
class CallRequest:
    """A call of a reward, a tool or an agent."""

    function: int
    arguments: dict[str, object] | None  # None asks for a tool's schema
    samples: int | None = None  # how many scores a reward's list must hold, if it returns one
    log: RewardLog = field(default_factory=RewardLog)  # its methods may be among `arguments`
    # Further arguments that are never copied, so only the calling process can pass them.
    shared: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class EpisodeRequest:
    """A call of an environment's method. `reset` first makes the instance, if there is none."""

    episode: int  # identifies the instance
    method: Literal["describe", "reset", "step", "tool", "get_reward", "close"]
    text: str = ""  # the turn for `step`, or the method's name for `tool`
    # The row's columns for `reset`, or the model's arguments for `tool`.
    arguments: dict[str, object] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)  # for making the instance
    style: EnvironmentStyle = "steps"  # for `describe` and `reset`
    seed: int | None = None  # seeds the global random generators during `reset`
    function: int = 0  # the environment's index in its pool, which holds no other function


@dataclass(frozen=True)
class Envelope:
    """A numbered request. The process answers with the pair of `number` and a Result."""

    number: int
    request: CallRequest | EpisodeRequest
    timeout: float


class CompletionMessages(list[dict[str, Any]]):
    """A completion's messages. `"text" in completion` raises, since it would always be False."""

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            raise TypeError(
                "this row's prompt is a list of messages, and so is its completion. Search "
                'completion[-1]["content"].'
            )
        return super().__contains__(item)


@dataclass(frozen=True)
class TrainerState:
    """The `trainer_state` argument of a TRL-style reward: a subset of transformers' `TrainerState`.

    Importing the real class would cost each reward process seconds.
    """

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    train_batch_size: int = 0
    logging_steps: int = 1
    eval_steps: int = 0
    save_steps: int = 0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


@dataclass(frozen=True)
class Score:
    value: float | None  # None where the reward does not apply. It may be NaN or infinite
    extras: dict[str, float]


@dataclass(frozen=True)
class Scores:
    """The result of one call of a reward."""

    scores: list[Score]
    log: RewardLog = field(default_factory=RewardLog)


@dataclass(frozen=True)
class ToolResult:
    text: str  # the text that the model sees
    content: str | list[Any]  # what rewards see, as TRL would put it in the tool's message


@dataclass(frozen=True)
class Observation:
    text: str = ""
    is_done: bool = False
    score: Score | None = None  # only `step` and `get_reward` give one


@dataclass(frozen=True)
class AgentResult:
    score: Score
    transcript: str | list[dict[str, Any]] | None = None
    call_rewards: dict[str, float] = field(default_factory=dict)  # by the response's id


@dataclass(frozen=True)
class EnvironmentTraits:
    """The answer to `describe`."""

    style: Literal["steps", "tools"]
    tool_schemas: list[dict[str, Any]]
    has_reward: bool


@dataclass(frozen=True)
class Failure:
    text: str  # continues a sentence that starts with the function's name
    message: str | None = None  # the exception's message, if there was one
    is_still_running: bool = False  # if so, the process must be replaced


@dataclass(frozen=True)
class Interrupted:
    """The request's process was lost, possibly because of another request."""

    was_running: bool


# A dict is a tool's schema.
Result = (
    Scores
    | ToolResult
    | Observation
    | AgentResult
    | EnvironmentTraits
    | dict[str, Any]
    | Failure
    | Interrupted
)
