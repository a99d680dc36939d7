"""The `data` section: where rows come from, and how they are read."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollmesh.config.fields import (
    OFFLINE,
    ONLINE,
    PAIRS,
    SFT,
    Count,
    OneOrMore,
    PathKind,
    Positive,
    Section,
    Seed,
    Text,
)
from rollmesh.config.objects import DataSource, FunctionSource

DataSources = Annotated[list[DataSource], OneOrMore, PathKind.LOCAL_OR_HUB]


class ColumnsConfig(Section):
    prompt: Text | None = None
    """Names the column that holds the prompt. A dot reaches inside a column. The default is the
    first of `prompt`, `question`, `problem` and `instruction` that the data has."""
    answer: Annotated[Text | None, ONLINE] = None
    """Names the column that rewards compare a completion with. The default is the first of
    `reward_model.ground_truth`, `ground_truth`, `answer` and `solution` that the row has."""
    completion: Annotated[Text | None, SFT] = None
    """Names the column that SFT learns to write. The default is the first of `completion`,
    `response`, `answer`, `solution` and `output` that the row has."""
    messages: Annotated[Text | None, SFT] = None
    """Names the column that holds a whole conversation or text for SFT. The default is `messages`,
    `conversations` or `text`."""
    chosen: Annotated[Text, PAIRS] = "chosen"
    """Names the column that holds the preferred answer of a preference pair."""
    rejected: Annotated[Text, PAIRS] = "rejected"
    """Names the column that holds the other answer of a preference pair."""
    images: Text | Literal[False] | None = None
    """Names the column that holds the row's image, or a list of them. The default is `images` or
    `image`. With `false`, no column's images are shown to the model, and `<image>` is plain
    text."""


class DataConfig(Section):
    # `Recipe` requires it. The default lets a program give this section beside `train_data`.
    train: Annotated[DataSources, Field(min_length=1)] = []
    """Names the training rows: a file, a pattern such as `parts/*.parquet`, a folder, a hub data
    set, or a list of these. It is required."""
    weights: list[Positive] | None = None
    """Gives a number for each source of `data.train`, which sets the source's share of the rows
    that are trained on, whatever its size. By default every row counts alike."""
    eval: DataSources = []
    """Names the held-out rows, in the same forms as `data.train`."""
    subset: Text | None = None
    """Names the subset to read from a folder or a hub data set, such as `main`."""
    train_split: Text = "train"
    """Names the split that `data.train` reads from a folder or a hub data set."""
    eval_split: Text = "test"
    """Names the split that `data.eval` reads from a folder or a hub data set."""
    encoding: Text = "utf-8"
    """Names the encoding of text files, by Python's name for it, such as `cp1252` or `utf-16`."""
    map: Annotated[FunctionSource | None, PathKind.FUNCTION] = None
    """Names a function, as `file.py:function` or `module:function`, that gets each row as a dict.
    It returns the columns to add or replace, or `None` to drop the row."""
    columns: ColumnsConfig = ColumnsConfig()
    conventions: Literal["rollmesh", "trl"] = "rollmesh"
    """Chooses whose rules turn demonstrations and pairs into tokens, and shuffle the rows. `trl`
    follows [TRL's trainers](data.md#trls-conventions)."""
    shuffle: bool = True
    """Sets whether each epoch takes the rows in a new random order."""
    seed: Seed | None = None
    """Seeds the order of the rows, in place of `seed`."""
    drop_last: bool = False
    """Sets whether an epoch's last batch is left out if it has fewer than `batch.rows` rows."""
    chat: bool = False
    """Sets whether a string prompt is sent through the chat template as a user message."""
    system: Text | None = None
    """Gives a system message for each prompt that has none. It implies `data.chat`."""
    max_prompt_tokens: Count | None = None
    """Rows with longer prompts are dropped. A prompt that leaves the model no room for a whole
    completion is dropped in any case."""
    max_tokens: Annotated[Count | None, OFFLINE] = None
    """In SFT and for preference pairs, a prompt with one answer is truncated to this many tokens.
    The default is the model's context length."""
    train_on: Annotated[Literal["answers", "assistant", "all"], SFT] = "answers"
    """Chooses the tokens in SFT's loss: those of the answers, or all, including the prompts.
    `assistant` differs from `answers` only [under TRL's conventions](data.md#trls-conventions)."""
    pack: Annotated[bool, SFT] = False
    """Sets whether SFT packs examples into rows of up to `data.max_tokens` tokens, so that
    `batch.rows` counts packs. Held-out rows are not packed."""

    @model_validator(mode="after")
    def _has_a_weight_for_each_source(self) -> Self:
        if self.train and self.weights is not None and len(self.weights) != len(self.train):
            raise ValueError(
                f"`data.weights` has {len(self.weights)} numbers, but `data.train` has "
                f"{len(self.train)} sources. Give one number for each."
            )
        return self
