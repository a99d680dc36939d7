"""Every argument of the installed TRL is accepted with its default, and is in one table."""

import dataclasses
import inspect
import re
import subprocess
import sys

import peft
import pytest
import transformers
import trl

import rollmesh.trl
from locations import REPOSITORY
from rollmesh import InputError
from rollmesh.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from rollmesh.trl.arguments import HONOURED, REFUSED, WITHOUT_EFFECT
from trl_scripts import make_rows, sum_of_ids

KINDS = ["GRPO", "RLOO", "SFT", "DPO", "Reward"]
ROWS = make_rows(4, "prompt", "completion")


def list_defaults(config):
    return {
        each.name: each.default_factory() if each.default is dataclasses.MISSING else each.default
        for each in dataclasses.fields(config)
        if each.name != "rollmesh"
    }


def list_parameters(trainer):
    return [(name, each.default) for name, each in inspect.signature(trainer).parameters.items()]


@pytest.mark.parametrize("kind", KINDS)
def test_the_arguments_and_defaults_are_trls(kind):
    config, trainer = f"{kind}Config", f"{kind}Trainer"
    assert list_defaults(getattr(rollmesh.trl, config)) == list_defaults(getattr(trl, config))
    assert list_parameters(getattr(rollmesh.trl, trainer)) == list_parameters(getattr(trl, trainer))


def test_each_argument_is_in_exactly_one_table():
    names = {"rollmesh"}
    for kind in KINDS:
        names |= {*list_defaults(getattr(trl, f"{kind}Config"))}
        names |= {name for name, _ in list_parameters(getattr(trl, f"{kind}Trainer"))}
    assert sorted([*HONOURED, *WITHOUT_EFFECT, *REFUSED]) == sorted(names)


@pytest.mark.parametrize(
    ("heading", "table"),
    [("Honoured", HONOURED), ("Without effect", WITHOUT_EFFECT), ("Refused", REFUSED)],
)
def test_the_manual_has_the_same_tables(heading, table):
    page = (REPOSITORY / "docs/reference/trl.md").read_text("utf-8")
    section = page.partition(f"### {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\|[^|]*\|([^|]*)\|", section, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", "".join(cells))) == sorted(table)


def test_arguments_without_effect_are_named_once(project, capsys):
    args = GRPOConfig(use_vllm=True, vllm_mode="server", deepspeed="zero3.json", learning_rate=1)
    GRPOTrainer(project.path / "model", sum_of_ids, args, ROWS)
    assert capsys.readouterr().err.endswith("no effect here: deepspeed, use_vllm, vllm_mode\n")


class OwnLoss(SFTTrainer):
    def compute_loss(self): ...


class ReadsGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__): ...


@pytest.mark.parametrize(
    ("name", "trainer", "settings", "keywords"),
    [
        ("neftune_noise_alpha", SFTTrainer, {"neftune_noise_alpha": 5}, {}),
        ("adafactor", SFTTrainer, {"optim": "adafactor"}, {}),
        ("num_cycles", SFTTrainer, {"lr_scheduler_kwargs": {"num_cycles": 2}}, {}),
        ("data_collator", SFTTrainer, {}, {"data_collator": print}),
        ("use_dora", SFTTrainer, {}, {"peft_config": peft.LoraConfig(use_dora=True)}),
        ("on_pre_optimizer_step", SFTTrainer, {}, {"callbacks": [ReadsGradients]}),
        ("compute_loss", OwnLoss, {}, {}),
        ("vespo", GRPOTrainer, {"loss_type": "vespo"}, {}),
        ("repetition_penalty", GRPOTrainer, {"repetition_penalty": 1.2}, {}),
        ("num_beams", GRPOTrainer, {"generation_kwargs": {"num_beams": 2}}, {}),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(
    project, name, trainer, settings, keywords
):
    args = (GRPOConfig if trainer is GRPOTrainer else SFTConfig)(**settings)
    with pytest.raises(InputError, match=name):
        trainer(project.path / "model", args=args, train_dataset=ROWS, **keywords)


def test_messages_speak_of_trls_arguments_and_members(project):
    args = GRPOConfig(project.path / "out", generation_batch_size=64)
    trainer = GRPOTrainer(project.path / "model", sum_of_ids, args, ROWS)
    with pytest.raises(InputError, match="`train_dataset` has 4 rows, but a batch takes 8"):
        trainer.train()
    with pytest.raises(AttributeError, match="It is on the workers"):
        trainer.optimizer.zero_grad()


def test_a_command_line_fills_a_config():
    from rollmesh.trl import TrlParser

    arguments = ["--learning_rate", "0.5", "--bf16", "false", "--rollmesh", '{"workers": 2}']
    (args,) = TrlParser(GRPOConfig).parse_args_and_config(arguments)
    assert (args.learning_rate, args.bf16, args.rollmesh) == (0.5, False, {"workers": 2})
    with pytest.raises(ImportError, match="has no KTOTrainer"):
        from rollmesh.trl import KTOTrainer  # noqa: F401


def test_neither_trl_nor_accelerate_is_needed(project):
    script = f"""
import sys
sys.modules.update(trl=None, accelerate=None, peft=None)
from rollmesh.trl import SFTTrainer
print(SFTTrainer({str(project.path / "model")!r}, train_dataset=[{{"text": "a"}}]).args.output_dir)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "model-SFT\n"
