"""The same script changes the weights under rollmesh.trl as it does under TRL."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl

import rollmesh.trl
import tiny
from trl_scripts import ON_CPU, make_rows, sum_of_ids

# Four updates with warm-up, decay and accumulation. Of 15 rows, the third update has 3, in
# micro-batches of 2 and 1, and the fourth begins another epoch.
SCHEDULE = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "weight_decay": 0.3,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-6,
    "logging_steps": 1,
    "save_strategy": "no",
}
SAMPLING = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "warmup_steps": 0,
    "num_generations": 4,
    "max_completion_length": 24,
    "shuffle_dataset": False,
    "temperature": 1.3,
}
PAIRS = make_rows(15, "prompt", "chosen", "rejected", chat=True)


def trained_weights(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def assert_same_change(ours, theirs, start):
    """Each tensor must have changed as in TRL, to a thousandth of that change."""
    ours, theirs = trained_weights(ours), trained_weights(theirs)
    assert any(not torch.equal(theirs[name], start[name]) for name in start)
    for name, before in start.items():
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * (theirs[name] - before).norm(), name


def assert_same_logs(ours, theirs, names):
    for own, their in zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True):
        for name in ("step", *names) if "loss" in their else ["step", "eval_loss"]:
            assert own[name] == pytest.approx(their[name], rel=2e-3, abs=1e-5), name


def train_both(kind, load, settings, **keywords):
    trainers = []
    for library in (rollmesh.trl, trl):
        args = getattr(library, f"{kind}Config")(library.__name__, **SCHEDULE | ON_CPU | settings)
        trainer = getattr(library, f"{kind}Trainer")(model=load(), args=args, **keywords)
        if library is trl:
            start = trained_weights(trainer.model)
        trainer.train()
        trainers.append(trainer)
    assert_same_change(trainers[0].model, trainers[1].model, start)
    return trainers


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (make_rows(15, "messages"), {"eval_strategy": "steps", "eval_steps": 3, "data_seed": 5}),
        (
            make_rows(15, "prompt", "completion"),
            {
                "loss_type": "dft",
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": {"min_lr_rate": 0.5},
                "warmup_steps": 0.3,
                "max_length": 20,
            },
        ),
    ],
    ids=["messages", "completions"],
)
def test_sft(model, project, rows, settings):
    project.edit_json("config.json", pad_token_id=2)  # chats then hold the padding token
    both = train_both("SFT", lambda: model, settings, train_dataset=rows, eval_dataset=rows.take(5))
    assert_same_logs(*both, ["loss", "grad_norm", "learning_rate"])
    ours, theirs = (each.evaluate() for each in both)
    for name in ("eval_loss", "eval_mean_token_accuracy"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


def test_sft_leaves_rows_as_they_are_if_it_is_told_to(model):
    rows = make_rows(15, "text").map(
        lambda row: {"input_ids": tiny.encode(row["text"])}, remove_columns="text"
    )
    skips = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    settings = skips | {"max_length": 3, "shuffle_dataset": True}
    train_both("SFT", lambda: model, settings, train_dataset=rows)


def test_dpo(model):
    both = train_both("DPO", lambda: model, {}, train_dataset=PAIRS, eval_dataset=PAIRS.take(4))
    assert_same_logs(*both, ["loss", "grad_norm", "learning_rate"])
    ours, theirs = (each.evaluate() for each in both)
    for name in (
        "loss",
        "rewards/margins",
        "rewards/chosen",
        "rewards/accuracies",
        "logps/rejected",
    ):
        assert ours[f"eval_{name}"] == pytest.approx(theirs[f"eval_{name}"], rel=1e-3)


def test_dpo_with_another_reference(model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    reference.model.norm.weight.data *= 2
    both = train_both("DPO", lambda: model, {}, train_dataset=PAIRS, ref_model=reference)
    assert_same_logs(*both, ["loss"])


def test_every_term_of_dpo(model):
    """The weights differ, so that faults in two terms cannot cancel."""
    terms = {
        "sigmoid": 1, "sigmoid_norm": 9, "hinge": 1.1, "ipo": 0.3, "robust": 1.2, "exo_pair": 1.3,
        "nca_pair": 1.4, "bco_pair": 1.5, "sppo_hard": 0.05, "apo_zero": 1.6, "apo_down": 1.7,
        "discopop": 1.8, "sft": 0.4,
    }  # fmt: skip
    settings = {
        "loss_type": list(terms),
        "loss_weights": list(terms.values()),
        "beta": 0.5,
        "label_smoothing": 0.2,
        "discopop_tau": 0.3,
        "optim": "sgd",
    }
    assert_same_logs(*train_both("DPO", lambda: model, settings, train_dataset=PAIRS), ["loss"])


def test_a_loaded_reward_model(model, project):
    tiny.make_classifier(project.model).save_pretrained(model)
    rows = PAIRS.add_column("margin", [0.1 * index for index in range(len(PAIRS))])
    both = train_both(
        "Reward",
        lambda: transformers.AutoModelForSequenceClassification.from_pretrained(model),
        {"center_rewards_coefficient": 0.1},
        train_dataset=rows,
    )
    assert_same_logs(*both, ["loss"])


def test_lora_on_a_loaded_model(model):
    config = peft.LoraConfig(
        r=4,
        target_modules=["q_proj", "v_proj", "down_proj"],
        modules_to_save=["lm_head"],
        use_rslora=True,
    )
    ours, _ = train_both(
        "DPO",
        lambda: transformers.AutoModelForCausalLM.from_pretrained(model),
        {},
        train_dataset=PAIRS,
        peft_config=config,
    )
    ours.save_model("saved")
    saved = json.loads(Path("saved/adapter_config.json").read_text())
    assert saved["base_model_name_or_path"] == model


def replay(trainer_class, run):
    """Returns a subclass of TRL's trainer that gets the completions which `run` sampled."""
    samples = list(map(json.loads, (run / "samples.jsonl").read_text().splitlines()))

    class Replaying(trainer_class):
        def _generate_single_turn(self, prompt_ids, *arguments, **keywords):
            result = super()._generate_single_turn(prompt_ids, *arguments, **keywords)
            taken = []
            for prompt in prompt_ids:
                found = next(each for each in samples if each["prompt_ids"] == list(prompt))
                samples.remove(found)
                taken.append(found["completion_ids"])
            return (taken, *result[1:]) if isinstance(result, tuple) else taken

    return Replaying


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GRPO", {"beta": 0.3, "num_iterations": 2, "epsilon": 0.02, "delta": 1.05}),
        (
            "GRPO",
            {
                "loss_type": "sapo",
                "scale_rewards": "batch",
                "num_iterations": 2,
                "mask_truncated_completions": True,
            },
        ),
        (
            "GRPO",
            {
                "loss_type": "cispo",
                "epsilon_high": 1.02,
                "num_iterations": 2,
                "entropy_coef": 0.1,
                "per_device_train_batch_size": 8,
                "gradient_accumulation_steps": 1,
            },
        ),
        (
            "GRPO",
            {
                "loss_type": "dr_grpo",
                "importance_sampling_level": "sequence",
                "scale_rewards": False,
                "num_iterations": 3,
            },
        ),
        ("RLOO", {"num_iterations": 2, "normalize_advantages": True, "reward_clip_range": (1, 5)}),
    ],
)
def test_the_same_completions_give_the_same_update(project, model, kind, settings):
    project.set_model("llama", {"vocab_size": tiny.KNOWN_IDS})  # TRL samples padded ids too
    settings = SCHEDULE | ON_CPU | SAMPLING | settings
    keywords = {"reward_funcs": sum_of_ids, "train_dataset": make_rows(5, "prompt")}
    args = getattr(rollmesh.trl, f"{kind}Config")("ours", **settings)
    ours = getattr(rollmesh.trl, f"{kind}Trainer")(model, args=args, **keywords)
    ours.train()
    trainer_class = replay(getattr(trl, f"{kind}Trainer"), Path("ours/run-1"))
    theirs = trainer_class(
        model, args=getattr(trl, f"{kind}Config")("theirs", **settings), **keywords
    )
    start = trained_weights(theirs.model)
    theirs.train()
    assert_same_change(ours.model, theirs.model, start)
    assert ours.state.global_step == 4
    own, their = (each.state.log_history[0] for each in (ours, theirs))
    for name in (
        "reward",
        "reward_std",
        "rewards/sum_of_ids/mean",
        "completions/mean_length",
        "num_tokens",
        "epoch",
    ):
        assert own[name] == pytest.approx(their[name], rel=1e-5), name
