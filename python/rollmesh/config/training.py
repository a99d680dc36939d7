"""The sections that define what is learnt: batches, sampling, advantages, loss and optimiser."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollmesh.config.fields import (
    DPO,
    ONLINE,
    PPO,
    Count,
    CountOrZero,
    NonNegative,
    OneOrMore,
    OnResume,
    Positive,
    Proportion,
    SampleCount,
    Section,
    Text,
    UsedBy,
)

Aggregation = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]


class BatchConfig(Section):
    rows: Annotated[int, Field(ge=1, le=2**16)] = 4
    """Sets the number of data rows in a step, at most 65,536. An epoch's last batch may have
    fewer."""
    samples: Annotated[SampleCount, ONLINE] = 8
    """Sets the number of completions sampled for each row, at most 4,096. They form the row's
    group."""
    updates: Count = 1
    """Sets the number of optimiser updates in a step. Each trains on its own part of the step's
    rows."""
    resample: Annotated[int, Field(ge=0, le=255), ONLINE] = 0
    """Limits the extra batches that a step may sample to replace groups whose rewards are all
    equal."""

    @model_validator(mode="after")
    def _has_a_row_per_update(self) -> Self:
        if self.updates > self.rows:
            raise ValueError(
                f"batch.updates is {self.updates}, but each update needs one of the step's "
                f"{self.rows} rows. Lower it, or raise batch.rows."
            )
        return self


class SamplingConfig(Section):
    max_new_tokens: Count = 256
    """Limits the tokens in a completion, counting all its turns and the replies to them."""
    temperature: NonNegative = 1.0
    """Sets the sampling temperature. 0 is greedy decoding, which only evaluation accepts."""
    top_k: CountOrZero = 0
    """Sampling keeps only this many of the most likely tokens. 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sampling keeps only the most likely tokens that together have this probability. 1 keeps
    all."""
    ignore_eos: bool = False
    """Sets whether a completion continues past an end-of-sequence token."""
    stop: Annotated[list[Text], OneOrMore] = []
    """Gives a stop string, or a list of them. A completion ends with the token that completes one,
    and keeps that token."""
    max_turns: Count = 8
    """With tools or an environment, the model takes at most this many turns in a completion."""


class EvalConfig(Section):
    every: Annotated[CountOrZero, OnResume.FREE] = 0
    """Sets the number of steps between evaluations. With 0, the run evaluates only before and after
    training."""
    samples: Annotated[SampleCount | None, ONLINE] = None
    """Sets the number of completions for each held-out row. The default is `batch.samples`, or 1 if
    evaluation is greedy."""
    temperature: Annotated[NonNegative | None, ONLINE] = None
    """Sets the sampling temperature in evaluation. The default is `sampling.temperature`."""
    pass_reward: Annotated[float, ONLINE] = 1.0
    """Sets the lowest reward that counts as a pass in pass@k."""


class AdvantageConfig(Section):
    baseline: Literal["group", "leave-one-out", "none", "critic"] = "group"
    """Chooses the baseline that is subtracted from the reward. PPO uses `critic`."""
    scale: Literal["group", "batch", "none"] = "group"
    """Chooses how advantages are normalised: `group` divides by the group's standard deviation, and
    `batch` whitens over all tokens of the step."""
    epsilon: Positive = 1e-6
    """This constant is added to the group's standard deviation before dividing by it."""
    gamma: Proportion = 1.0
    """Sets the discount factor per token. It applies with the baselines `none` and `critic`."""
    gae_lambda: Annotated[Proportion, PPO] = 0.95
    """Sets the lambda of generalised advantage estimation. It applies with the baseline
    `critic`."""
    overlong_share: Proportion = 0.0
    """A length penalty grows over this last share of `sampling.max_new_tokens`. 0 turns it off."""
    overlong_penalty: NonNegative = 1.0
    """Sets the length penalty of a completion that reaches `sampling.max_new_tokens`."""

    @model_validator(mode="after")
    def _has_a_group_to_scale_by(self) -> Self:
        if self.scale == "group" and not self.compares_samples:
            raise ValueError(
                f"advantage.baseline is {self.baseline}, which compares no group. Set "
                "advantage.scale to batch or none."
            )
        return self

    @property
    def compares_samples(self) -> bool:
        return self.baseline in ("group", "leave-one-out")


class LossConfig(Section):
    kind: Literal["clipped", "gspo", "cispo", "sigmoid", "ipo"] = "clipped"
    """Chooses the loss function. DPO takes `sigmoid` or `ipo`, and GRPO and PPO take the others."""
    aggregation: Annotated[Aggregation, UsedBy(("grpo", "ppo", "sft"))] = "token-mean"
    """Chooses how the token losses of an update are reduced to one number."""
    clip_low: Annotated[Proportion, ONLINE] = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: Annotated[NonNegative, ONLINE] = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    clip_dual: Annotated[Annotated[float, Field(gt=1)] | None, ONLINE] = None
    """Where the advantage is negative, the probability ratio is clipped above at this."""
    kl: Annotated[NonNegative, ONLINE] = 0.0
    """Sets the coefficient of the KL divergence to the starting model. Without LoRA, a value above
    0 loads a second copy of that model."""
    kl_estimator: Annotated[Literal["k1", "k2", "k3", "k3-weighted", "k3-clamped"], ONLINE] = "k3"
    """Chooses how the KL divergence is estimated from a sampled token."""
    kl_in: Annotated[Literal["loss", "reward"], ONLINE] = "loss"
    """Sets whether the KL penalty is added to the loss or subtracted from the reward."""
    entropy: Annotated[float, ONLINE] = 0.0
    """Sets the coefficient of the entropy bonus on each token."""
    max_weight: Annotated[float, Field(ge=1), ONLINE] = 2.0
    """With `max_staleness`, importance weights are truncated at this value."""
    beta: Annotated[Positive, DPO] = 0.1
    """Sets the beta of DPO. A higher value keeps the model closer to the starting model."""
    router_aux_loss_coef: NonNegative = 0.0
    """Sets the coefficient of the experts' [balancing loss](experts.md#the-balancing-loss)."""


class CriticConfig(Section):
    lr: NonNegative = 1e-5
    """Sets the learning rate of PPO's critic. Its other optimiser settings are those of
    `optimizer`."""
    clip: NonNegative = 0.2
    """Sets how far a predicted value may move within a step before the value loss is clipped."""


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """Sets the rank of the adapters, which are on every linear layer except the output head
    and the routers of experts. Without a `lora` section, all weights train."""
    alpha: Positive = 32.0
    """The adapters' output is scaled by alpha / rank."""
    experts: bool = True
    """Gives each routed expert adapters of its own. If false, the routed experts stay frozen. A
    shared expert is adapted either way."""


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """Chooses the optimiser. SGD has no momentum."""
    lr: NonNegative = 1e-6
    """Sets the peak learning rate."""
    weight_decay: NonNegative = 0.0
    """Sets the decoupled weight decay, which applies to every weight that trains."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Chooses how the learning rate decays after the warm-up."""
    warmup_steps: CountOrZero = 0
    """Sets the number of steps over which the learning rate rises to its peak."""
