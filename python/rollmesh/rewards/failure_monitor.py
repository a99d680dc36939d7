"""Ends a run whose rewards teach it nothing, because they keep failing or never give a number."""

import collections
from collections.abc import Callable, Sequence

from rollmesh.data.prompts import PromptDataset
from rollmesh.errors import RewardError

# A run ends after this many failed rows in succession: few if no row has worked yet, and many
# otherwise. Each limit is raised to the batch size if that is larger.
_FEW_ROWS = 4
_MANY_ROWS = 64


class RewardFailureMonitor:
    def __init__(
        self,
        sources: Sequence[tuple[str, float]],
        batch_rows: int,
        warn: Callable[[str], None],
        optional: str = "",
    ) -> None:
        """`sources` has the name and the weight of each source of rewards. The one that is called
        `optional` need not give a number."""
        self._optional = optional
        self._names = [name for name, _ in sources]
        # A source of weight 0 teaches nothing, so it counts only if every source has weight 0.
        self._weighted_sources = {at for at, (_, weight) in enumerate(sources) if weight} or {
            *range(len(sources))
        }
        self._few = max(_FEW_ROWS, batch_rows)
        self._many = max(_MANY_ROWS, batch_rows)
        self._warn = warn
        self._last_failure = ""
        self._has_worked = False
        self._failed_rows = 0  # consecutive rows whose samples all failed
        self._failed_environment_rows = 0
        self._rows: collections.Counter[PromptDataset] = collections.Counter()
        # For each data set, the indices of the sources that have given a number.
        self._with_numbers: dict[PromptDataset, set[int]] = collections.defaultdict(set)

    def note_failure(self, text: str) -> None:
        if not self._last_failure:
            self._warn(f"{text}\nSamples that fail in this way are left out, and counted.")
        self._last_failure = text

    def review(
        self,
        data: PromptDataset,
        gave_number: Sequence[bool],
        *,
        has_failed: bool,
        environment_has_failed: bool,
        may_end_run: bool,
    ) -> None:
        """Records one row, and raises RewardError at a limit if the row `may_end_run`.

        `gave_number` says for each source whether it scored any sample, and `has_failed` whether
        all samples failed.
        """
        self._rows[data] += 1
        if not has_failed:
            self._has_worked = True
            self._with_numbers[data] |= {at for at, gave in enumerate(gave_number) if gave}
        if not may_end_run:
            return
        self._failed_rows = self._failed_rows + 1 if has_failed else 0
        self._failed_environment_rows = (
            self._failed_environment_rows + 1 if environment_has_failed else 0
        )
        # A function that has worked gets the higher limit, since `RewardFunction` detects its
        # outages by repeating an earlier call. An environment has no such check.
        limit = self._many if self._has_worked else self._few
        if self._failed_rows >= limit or self._failed_environment_rows >= self._few:
            raise RewardError(
                f"no reward for the last {self._failed_rows} rows. {self._last_failure}"
            )
        if self._rows[data] >= self._many:
            self._require_number(data)

    def finish(self, data: PromptDataset) -> None:
        """Makes the checks at the end of a run, which may have been too short to reach a limit."""
        self._require_number(data)
        for at, name in enumerate(self._names):
            if at not in self._with_numbers[data] and name != self._optional:
                self._warn(f"{name} gave no number for any sample of {data.name}.")

    def _require_number(self, data: PromptDataset) -> None:
        if self._with_numbers[data] & self._weighted_sources or not self._names:
            return
        names = " and ".join(self._names[at] for at in sorted(self._weighted_sources))
        remedy = (
            ", or add a `reward`"
            if names == self._optional
            else ", and leave turns the room to end in `sampling.max_new_tokens`"
        )
        cause = self._last_failure or (
            f"There was only None from {names}. Return a number for each sample that can be "
            f"judged{remedy}."
        )
        raise RewardError(f"no reward for any of {self._rows[data]} rows of {data.name}. {cause}")
