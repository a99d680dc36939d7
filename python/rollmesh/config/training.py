"""The sections that define what is learnt: batches, sampling, advantages, loss and optimiser."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from rollmesh.config.fields import (
    DISTILL,
    DPO,
    OFFLINE,
    ONLINE,
    PAIRS,
    PPO,
    Count,
    CountOrZero,
    NonNegative,
    OneOrMore,
    OnResume,
    PathKind,
    Positive,
    Proportion,
    SampleCount,
    Section,
    Text,
    UsedBy,
    is_grammar_text,
)

Aggregation = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]
PolicyLoss = Literal["clipped", "gspo", "cispo", "sequence", "sapo"]
PreferenceLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair",
    "sppo_hard", "apo_zero", "apo_down", "discopop", "sft",
]  # fmt: skip
Fraction = Annotated[float, Field(ge=0, lt=1)]


class BatchConfig(Section):
    rows: Annotated[int, Field(ge=1, le=2**16)] = 4
    """Sets the number of data rows in a step, at most 65,536. An epoch's last batch may have
    fewer."""
    samples: Annotated[SampleCount, ONLINE] = 8
    """Sets the number of completions sampled for each row, at most 4,096. They form the row's
    group."""
    updates: Count = 1
    """Sets the number of optimiser updates in a step. Each trains on its own part of the step's
    rows, or of its samples if there are more updates than rows."""
    iterations: Annotated[int, Field(ge=1, le=1024)] = 1
    """Sets the number of passes over a step's samples. Each pass makes `batch.updates` updates."""
    resample: Annotated[int, Field(ge=0, le=255), ONLINE] = 0
    """Limits the extra batches that a step may sample to replace groups whose rewards are all
    equal."""

    @property
    def updates_per_step(self) -> int:
        return self.updates * self.iterations


class SamplingConfig(Section):
    max_new_tokens: Count = 256
    """Limits the tokens in a completion, counting all its turns and the replies to them. With an
    `agent`, it limits each answer."""
    temperature: NonNegative = 1.0
    """Sets the sampling temperature. 0 is greedy decoding, which only evaluation accepts."""
    top_k: CountOrZero = 0
    """Sampling keeps only this many of the most likely tokens. 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sampling keeps only the most likely tokens that together have this probability. 1 keeps
    all."""
    min_p: Proportion = 0.0
    """Sampling keeps only tokens that have at least this share of the likeliest token's
    probability. 0 keeps all."""
    json_schema: Annotated[Text | dict[str, JsonValue] | None, PathKind.LOCAL] = None
    """Makes each completion [JSON that follows a schema](structured-output.md). It is the schema's
    file, or the schema itself."""
    regex: Text | None = None
    """Makes each completion match a regular expression as a whole."""
    grammar: Annotated[Text | None, PathKind.GRAMMAR] = None
    """Makes each completion follow a grammar in Lark or GBNF. It is the grammar's file, or its
    text."""
    ignore_eos: bool = False
    """Sets whether a completion continues past an end-of-sequence token."""
    stop: Annotated[list[Text], OneOrMore] = []
    """Gives a stop string, or a list of them. A completion ends with the token that completes one,
    and keeps that token."""
    max_turns: Count = 8
    """With tools or an environment, the model takes at most this many turns in a completion."""

    @property
    def has_format(self) -> bool:
        return self.json_schema is not None or bool(self.regex or self.grammar)

    @property
    def restricts_tokens(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.has_format)

    @property
    def format_file(self) -> Path | None:
        """The file that `json_schema` or `grammar` names, if either does."""
        if self.grammar and not is_grammar_text(self.grammar):
            return Path(self.grammar)
        return Path(self.json_schema) if isinstance(self.json_schema, str) else None

    @model_validator(mode="after")
    def _has_one_format_that_can_end(self) -> Self:
        if sum(each is not None for each in (self.json_schema, self.regex, self.grammar)) > 1:
            raise ValueError(
                "`sampling` may have one of `json_schema`, `regex` and `grammar`. Keep one."
            )
        if self.has_format and self.ignore_eos:
            raise ValueError("a completion with a format must end. Remove `sampling.ignore_eos`.")
        return self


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
    at_ends: Annotated[bool, OnResume.FREE] = True
    """Sets whether the run evaluates before its first step and after its last."""
    best: Annotated[Text | None, OnResume.FREE] = None
    """Names a held-out metric, such as `reward` or `gsm8k/pass@1`. The checkpoint at which it was
    best is kept, and becomes the run's model."""
    best_is: Annotated[Literal["highest", "lowest"] | None, OnResume.FREE] = None
    """Sets which value of `eval.best` is best. The default is the lowest `loss` or `divergence`,
    and the highest of any other metric."""
    patience: Annotated[Count | None, OnResume.FREE] = None
    """The run stops once `eval.best` has not improved for this many evaluations."""

    @model_validator(mode="after")
    def _has_a_metric_to_watch(self) -> Self:
        if not self.best and (self.patience or self.best_is):
            raise ValueError(
                "`eval.patience` and `eval.best_is` need a metric. Name one in `eval.best`."
            )
        if self.patience and not self.every:
            raise ValueError("`eval.patience` needs evaluations during the run. Set `eval.every`.")
        return self


class AdvantageConfig(Section):
    baseline: Literal["group", "leave-one-out", "none", "critic"] = "group"
    """Chooses the baseline that is subtracted from the reward. PPO uses `critic`."""
    scale: Literal["group", "batch", "batch-rewards", "batch-samples", "none"] = "group"
    """Chooses how advantages are normalised: `group` divides by the group's standard deviation, and
    `batch` whitens over all tokens of the step. The other two divide by the standard deviation of
    the step's rewards, or of its samples' advantages."""
    epsilon: Positive = 1e-6
    """This constant is added to a standard deviation of samples before dividing by it."""
    gamma: Proportion = 1.0
    """Sets the discount factor per token. It applies with the baselines `none` and `critic`."""
    gae_lambda: Annotated[Proportion, PPO] = 0.95
    """Sets the lambda of generalised advantage estimation. It applies with the baseline
    `critic`."""
    overlong_share: Proportion = 0.0
    """A length penalty grows over this last share of `sampling.max_new_tokens`. 0 turns it off."""
    overlong_penalty: NonNegative = 1.0
    """Sets the length penalty of a completion that reaches `sampling.max_new_tokens`."""
    reward_clip: tuple[float, float] | None = None
    """Gives the lowest and the highest reward. Others are clipped to these before any penalty."""

    @model_validator(mode="after")
    def _has_a_range_to_clip_to(self) -> Self:
        if self.reward_clip and self.reward_clip[0] > self.reward_clip[1]:
            raise ValueError("advantage.reward_clip has its highest value first. Swap the two.")
        return self

    @model_validator(mode="after")
    def _has_a_group_to_scale_by(self) -> Self:
        if self.scale not in ("batch", "none") and not self.compares_samples:
            raise ValueError(
                f"advantage.baseline is {self.baseline}, which compares no group. Set "
                "advantage.scale to batch or none."
            )
        return self

    @property
    def compares_samples(self) -> bool:
        return self.baseline in ("group", "leave-one-out")


class LossConfig(Section):
    kind: Literal[PolicyLoss, "dft", PreferenceLoss] = "clipped"
    """Chooses the [loss function](maths.md). The first five are for sampled completions, `dft` is
    for SFT, and the others are for DPO."""
    terms: Annotated[dict[PreferenceLoss, float], DPO] = {}
    """Makes DPO's loss a weighted sum in place of `loss.kind`, such as `{sigmoid: 1, sft: 0.2}`."""
    aggregation: Annotated[Aggregation, UsedBy((*ONLINE.algorithms, "sft"))] = "token-mean"
    """Chooses how the token losses of an update are reduced to one number."""
    clip_low: Annotated[Proportion, ONLINE] = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: Annotated[NonNegative, ONLINE] = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    clip_dual: Annotated[Annotated[float, Field(gt=1)] | None, ONLINE] = None
    """Where the advantage is negative, the probability ratio is clipped above at this."""
    kl: Annotated[NonNegative, ONLINE] = 0.0
    """Sets the coefficient of the KL divergence to the `reference` model. A value above 0 loads
    that model too, unless it is the base of a LoRA run."""
    kl_estimator: Annotated[Literal["k1", "k2", "k3", "k3-weighted", "k3-clamped"], ONLINE] = "k3"
    """Chooses how the KL divergence is estimated from a sampled token."""
    kl_in: Annotated[Literal["loss", "reward"], ONLINE] = "loss"
    """Sets whether the KL penalty is added to the loss or subtracted from the reward."""
    entropy: Annotated[float, ONLINE] = 0.0
    """Sets the coefficient of the entropy bonus on each token."""
    max_weight: Annotated[float, Field(ge=1), ONLINE] = 2.0
    """With `max_staleness`, importance weights are truncated at this value."""
    beta: Annotated[Positive, DPO] = 0.1
    """Sets the beta of DPO. A higher value keeps the model closer to the `reference` model."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5), DPO] = 0.0
    """Sets the share of pairs that the losses `robust` and `exo_pair` take to be mislabelled."""
    discopop_tau: Annotated[Positive, DPO] = 0.05
    """Sets the temperature with which the loss `discopop` blends its two parts."""
    center_rewards: Annotated[NonNegative, UsedBy(("reward",))] = 0.0
    """Sets the coefficient of a term that keeps a reward model's mean output near 0."""
    micro_batch_rows: Annotated[Count | None, PAIRS] = None
    """Makes the loss a mean of the means over this many pairs at a time, as TRL's is when it
    accumulates gradients. It changes nothing about the memory that a step takes."""
    mask_cut_off: Annotated[bool, ONLINE] = False
    """Sets whether samples that reach `sampling.max_new_tokens` are left out of the loss. Their
    rewards still count in their group's baseline."""
    sapo_temperatures: Annotated[tuple[Positive, Positive], ONLINE] = (1.0, 1.05)
    """Sets the temperatures of the loss `sapo`, for positive and for negative advantages."""
    divergence: Annotated[Literal["reverse-kl", "forward-kl", "jensen-shannon"], DISTILL] = (
        "reverse-kl"
    )
    """Chooses the divergence from the teacher that distillation minimises."""
    teacher_share: Annotated[float, Field(gt=0, lt=1), DISTILL] = 0.5
    """Sets the teacher's share of the mixture in the Jensen-Shannon divergence."""
    distill: Annotated[Positive, DISTILL] = 1.0
    """Sets the coefficient of the divergence, which weighs it against any reward."""
    router_aux_loss_coef: NonNegative = 0.0
    """Sets the coefficient of the experts' [balancing loss](experts.md#the-balancing-loss)."""

    @property
    def preference_terms(self) -> dict[str, float]:
        return {str(name): weight for name, weight in self.terms.items()} or {self.kind: 1.0}

    @model_validator(mode="after")
    def _smooths_where_it_must(self) -> Self:
        terms = self.preference_terms
        if "exo_pair" in terms and not self.label_smoothing:
            raise ValueError("the loss exo_pair needs `loss.label_smoothing` above 0. Set it.")
        if self.label_smoothing and not terms.keys() & {"robust", "exo_pair"}:
            raise ValueError(
                "only the losses robust and exo_pair read `loss.label_smoothing`. Remove it."
            )
        return self


class CriticConfig(Section):
    lr: NonNegative = 1e-5
    """Sets the learning rate of PPO's critic. Its other optimiser settings are those of
    `optimizer`."""
    clip: NonNegative = 0.2
    """Sets how far a predicted value may move within a step before the value loss is clipped."""


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """Sets the rank of the adapters. Without a `lora` section, all weights train."""
    alpha: Positive = 32.0
    """The adapters' output is scaled by alpha / rank."""
    experts: bool = True
    """Gives each routed expert adapters of its own. If false, the routed experts stay frozen. A
    shared expert is adapted either way."""
    targets: Annotated[list[Text], OneOrMore] = []
    """Names the linear layers that get adapters, by the ends of their names or by regular
    expressions. The default is all but the output head and the routers of experts."""
    also_train: Annotated[list[Text], OneOrMore] = []
    """Names modules that train whole beside the adapters, such as `embed_tokens` or `norm`."""
    untie: bool = False
    """Sets whether a tied embedding and head train apart if `also_train` names both. Naming only
    one always unties them."""
    rslora: bool = False
    """Sets whether the adapters' output is scaled by alpha over the square root of the rank."""
    dropout: Annotated[Fraction, OFFLINE] = 0.0
    """Sets the share of the adapters' inputs that training drops. Sampled completions are always
    trained without dropout, by the policy that sampled them."""
    untrained_tokens: bool = True
    """Sets whether the rows of tokens that the run needs, and the model has never learnt, train
    beside the adapters."""


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """Chooses the optimiser. SGD has no momentum."""
    lr: NonNegative = 1e-6
    """Sets the peak learning rate."""
    weight_decay: NonNegative = 0.0
    """Sets the decoupled weight decay."""
    decay_norms_and_biases: bool = True
    """Sets whether weight decay applies to norms and biases too. In transformers it does not."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Sets the decay rates of AdamW's two moments."""
    epsilon: Positive = 1e-8
    """AdamW adds this to the root of its second moment before dividing by that."""
    freeze_padding: bool = False
    """Sets whether the row of the config's `pad_token_id` gets no gradient through the embedding,
    as in transformers."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Chooses how the learning rate decays after the warm-up."""
    warmup_steps: CountOrZero = 0
    """Sets the number of steps over which the learning rate rises to its peak."""
    warmup_share: Proportion = 0.0
    """Sets the warm-up's length as a share of the run, in place of `optimizer.warmup_steps`."""
    warmup_from_zero: bool = False
    """Sets whether the warm-up's first step has a rate of 0, as in transformers."""
    min_lr: NonNegative = 0.0
    """Sets the least learning rate, at which a linear or cosine decay ends."""
    schedule_by: Literal["step", "update"] = "step"
    """Sets what the schedule and its warm-up count. In transformers they count updates."""
    max_updates: Annotated[Count | None, OnResume.FREE] = None
    """With `optimizer.schedule_by: update`, the run and its schedule end after this many updates,
    even within a step."""

    @model_validator(mode="after")
    def _has_one_schedule(self) -> Self:
        if self.warmup_steps and self.warmup_share:
            raise ValueError(
                "`optimizer.warmup_steps` and `optimizer.warmup_share` are both set. Remove one."
            )
        if self.max_updates and self.schedule_by != "update":
            raise ValueError(
                "`optimizer.max_updates` needs `optimizer.schedule_by: update`. Set it."
            )
        if self.min_lr > self.lr:
            raise ValueError("`optimizer.min_lr` is above `optimizer.lr`. Lower it.")
        if self.min_lr and self.schedule == "constant":
            raise ValueError(
                "`optimizer.min_lr` is where a decay ends. Set `optimizer.schedule` to linear or "
                "cosine."
            )
        return self
