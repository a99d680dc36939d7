"""The values that describe a job's step to the planner: its calls, its batch and its lengths."""

from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig, list_layout_keys


class StepShape(NamedTuple):
    """The batch structure of one training step, as far as it affects the plan."""

    rows: int  # prompts or examples per step
    samples: int  # sequences per row
    algorithm: core.GraphSettings  # decides the graph that the planner simulates
    has_pairs: bool = False  # a row is a chosen and rejected pair, which stays together
    updates: int = 1  # optimizer updates in each pass over the step's batch
    iterations: int = 1  # passes over the batch


class SequenceLengths(NamedTuple):
    """Lengths in tokens. The longest determine the memory, and the means determine the time."""

    longest_prompt: int
    mean_prompt: float
    longest_answer: int
    mean_answer: float
    answer_stddev: float | None = None  # without it, the planner assumes a usual spread


class ModelCall(NamedTuple):
    """One use of a model that the planner must place, such as generation or training.

    The first word of `name` is the call's key in the recipe's `placement` section. Further calls
    with the same key are numbered, as in "reward 2".
    """

    name: str
    model: core.ModelSpec
    kind: core.CallKind = core.CallKind.score
    weight_source: str = ""  # the earlier call that trains the weights which this one reads
    # If above 0, the call runs before or between training steps, as evaluation does. Its work,
    # averaged over the steps, is then this fraction of one step's rows.
    off_step_share: float = 0
    # If above 0, the model is a sequence classifier with this many parameters. It runs outside the
    # engine, and cannot be sharded.
    classifier_params: int = 0

    def to_core(self, placement: PlacementConfig) -> core.ModelCall:
        """Returns the planner's form of the call, with the settings that `placement` pins."""
        key = self.name.split()[0]
        pins = core.PinnedSettings()
        if own := getattr(placement, key):
            pins = core.PinnedSettings(
                own.ranks, **own.model_dump(include=set(list_layout_keys(key)))
            )
        return core.ModelCall(
            self.name,
            self.kind,
            self.model,
            pins,
            self.weight_source,
            self.off_step_share,
            self.classifier_params,
        )
