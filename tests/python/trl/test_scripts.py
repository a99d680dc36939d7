"""What a TRL script does around `train`: callbacks, checkpoints, saving, tools and launchers."""

import asyncio
import functools
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl

import rollmesh.trl
import tiny
import truth
from projects import read_tensors
from rollmesh import InputError
from rollmesh.system.json_lines import read_log
from rollmesh.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl_scripts import ON_CPU, make_rows, sum_of_ids
from upload_hub import open_upload_hub

ROWS = make_rows(8, "text")
SFT = ON_CPU | {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "logging_steps": 1}
GRPO = ON_CPU | {"num_generations": 4, "max_completion_length": 8, "logging_steps": 1}
load = transformers.AutoModelForCausalLM.from_pretrained


def train_sft(model, folder="out", resume=None, keywords=None, **settings):
    args = SFTConfig(folder, **SFT | settings)
    trainer = SFTTrainer(model, args, **{"train_dataset": ROWS} | (keywords or {}))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def list_losses(trainer):
    return [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]


class Recorder(transformers.TrainerCallback):
    """Records the events of a run, which it stops after 5 steps."""

    def __init__(self):
        self.events = []
        spans = [f"{span}_{end}" for span in ("train", "epoch", "step") for end in ("begin", "end")]
        for hook in (*spans, "log", "evaluate", "save"):
            setattr(self, f"on_{hook}", functools.partial(self.record, hook))

    def record(self, hook, args, state, control, **_):
        self.events.append((hook, state.global_step))
        control.should_training_stop |= hook == "step_end" and state.global_step == 5


def test_callbacks_get_the_events_that_transformers_gives_them(model):
    timing = {"logging_steps": 2, "eval_strategy": "epoch", "save_steps": 3, "eval_on_start": True}
    events = []
    for library in (rollmesh.trl, trl):
        args, recorder = library.SFTConfig(library.__name__, **SFT | timing), Recorder()
        library.SFTTrainer(
            model, args, train_dataset=ROWS, eval_dataset=ROWS.take(2), callbacks=[recorder]
        ).train()
        events.append(recorder.events)
    assert events[0] == events[1]


def test_a_run_resumes_from_any_checkpoint_and_overwrites_no_other(model):
    whole = train_sft(model, max_steps=4, save_steps=2)
    recorder = Recorder()
    again = train_sft(
        model, "elsewhere", "out/checkpoint-2", {"callbacks": [recorder]}, max_steps=4, save_steps=2
    )
    assert [step for hook, step in recorder.events if hook == "step_end"] == [3, 4]
    assert list_losses(again) == list_losses(whole)
    assert torch.equal(truth.flatten(again.model), truth.flatten(load("out/checkpoint-4")))
    longer = train_sft(model, resume=True, max_steps=5, save_total_limit=1)
    assert list_losses(longer)[:4] == list_losses(whole)
    train_sft(model, max_steps=1)
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "checkpoint-1",
        "checkpoint-5",
        "run-1",
        "run-2",
    ]
    with pytest.raises(InputError, match="no checkpoint"):
        train_sft(model, "empty", resume=True)


def test_a_trainer_goes_back_to_a_checkpoint_of_its_own_run(model):
    trainer = train_sft(model, max_steps=4, save_steps=2)
    losses = list_losses(trainer)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert list_losses(trainer) == losses
    assert Path("out/run-2/checkpoints/step-00000004").is_dir()


def test_a_refused_resume_leaves_no_copy_to_pass_for_the_latest_run(model):
    train_sft(model, max_steps=2, save_steps=1)
    for resume in ("out/checkpoint-1", "out/checkpoint-2"):
        with pytest.raises(InputError, match="data"):
            train_sft(model, "out", resume, {"train_dataset": ROWS.take(4)}, max_steps=3)
        assert [path.name for path in Path("out").glob("run-*")] == ["run-1"]


def test_an_endless_stream_is_packed_as_its_first_rows_are(model):
    # The 256 packs need more than one window of rows.
    settings = {"packing": True, "max_length": 64, "max_steps": 4}
    settings |= {"per_device_train_batch_size": 64, "train_sampling_strategy": "sequential"}
    rows = make_rows(4000, "text")
    stream = rows.to_iterable_dataset().repeat(None)
    streamed = train_sft(model, keywords={"train_dataset": stream}, **settings)
    listed = train_sft(model, keywords={"train_dataset": rows}, **settings)
    assert list_losses(streamed) == list_losses(listed)
    with pytest.raises(InputError, match="`packing` needs `max_length`"):
        train_sft(model, keywords={"train_dataset": stream}, **settings | {"max_length": None})


def test_a_stream_without_max_steps_is_read_to_its_end(model):
    settings = {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    streamed = train_sft(model, keywords={"train_dataset": ROWS.to_iterable_dataset()}, **settings)
    assert list_losses(streamed) == list_losses(train_sft(model, **settings))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_after_ctrl_c_the_trained_weights_are_saved(model, is_loaded):
    class Interrupter(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            with pytest.raises(InputError, match="during `train`"):
                trainer.save_model()
            if state.global_step == 2:
                signal.raise_signal(signal.SIGINT)

    args = SFTConfig("out", max_steps=9, **SFT)
    trainer = SFTTrainer(
        load(model) if is_loaded else model, args, train_dataset=ROWS, callbacks=[Interrupter()]
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    expected = load(f"out/run-1/checkpoints/step-{trainer.state.global_step:08}")
    assert trainer.state.global_step < 9
    assert torch.equal(truth.flatten(load("out")), truth.flatten(expected))


@pytest.mark.parametrize("loads_best", [False, True])
def test_the_best_checkpoint_outlives_pruning_and_going_back(model, loads_best):
    """The loss falls at every step, so its highest value is that of step 1."""
    settings = {
        "max_steps": 4, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1,
        "save_total_limit": 2, "metric_for_best_model": "loss", "greater_is_better": True,
        "load_best_model_at_end": loads_best, "keywords": {"eval_dataset": ROWS},
    }  # fmt: skip
    train_sft(model, **settings)
    best = truth.flatten(load("out/checkpoint-1"))
    again = train_sft(model, "elsewhere", resume="out/checkpoint-3", **settings)
    assert torch.equal(truth.flatten(load("elsewhere/run-1/checkpoints/step-00000001")), best)
    assert torch.equal(truth.flatten(again.model), best) == loads_best


def test_early_stopping_leaves_the_best_model(model):
    """The held-out rows use other letters than the training rows, so their loss soon rises."""
    held_out = {"near": ROWS.take(2), "far": datasets.Dataset.from_dict({"text": ["xyz0", "zyx1"]})}
    keywords = {"eval_dataset": held_out, "callbacks": [transformers.EarlyStoppingCallback(2)]}
    trainer = train_sft(
        model, keywords=keywords, max_steps=20, eval_strategy="steps", eval_steps=1, save_steps=1,
        save_total_limit=1, load_best_model_at_end=True, metric_for_best_model="eval_far_loss",
    )  # fmt: skip
    state = trainer.state
    assert state.global_step == state.best_global_step + 2 < 20
    assert trainer.evaluate()["eval_far_loss"] == pytest.approx(state.best_metric)
    trainer.save_model()
    assert torch.equal(truth.flatten(load("out")), truth.flatten(load(state.best_model_checkpoint)))


def test_a_tokenizer_a_format_and_lora_on_a_named_model(model):
    tokenizer = tiny.make_tokenizer(template="{{ messages[0].content }}")
    keywords = {
        "train_dataset": make_rows(4, "question").to_iterable_dataset().repeat(None),
        "formatting_func": lambda row: f"{row['question']} yes",
        "processing_class": tokenizer,
        "peft_config": peft.LoraConfig(r=2, lora_dropout=0.1, layers_to_transform=[1]),
    }
    trainer = train_sft(model, keywords=keywords, max_steps=3)
    trainer.save_model("saved")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("saved")
    factors = {name: each for name, each in adapted.named_parameters() if "lora_B" in name}
    assert [name.split(".")[4:7:2] for name in factors] == [["1", "q_proj"], ["1", "v_proj"]]
    assert all(each.any() for each in factors.values())
    assert (
        transformers.AutoTokenizer.from_pretrained("saved").chat_template == tokenizer.chat_template
    )
    ids = torch.tensor([tiny.encode("abc")])
    assert torch.equal(trainer.model.eval()(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize("is_changed", [False, True])
def test_checkpoints_name_the_source_of_a_loaded_base_unless_it_has_changed(model, is_changed):
    base = load(model)
    base.config.use_cache = False
    base.model.norm.weight.data += is_changed
    trainer = train_sft(peft.get_peft_model(base, peft.LoraConfig()), max_steps=1)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("out/checkpoint-1")
    assert (adapted.active_peft_config.base_model_name_or_path == model) != is_changed
    ids = torch.tensor([tiny.encode("abc")])
    assert torch.equal(trainer.model(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize(
    ("is_loaded", "is_tied", "whole"),
    [(True, True, None), (True, False, ["lm_head"]), (False, False, None)],
)
def test_an_adapter_keeps_the_tokens_of_a_new_chat_template(
    project, model, is_loaded, is_tied, whole
):
    project.set_model("llama", {"tie_word_embeddings": is_tied, "vocab_size": tiny.KNOWN_IDS})
    tokenizer = tiny.make_tokenizer(
        template="{% for each in messages %}{{ each.content }}<|end|>{% endfor %}"
    )
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.save_pretrained("donor")
    project.model.config.save_pretrained("donor")
    config = peft.LoraConfig(modules_to_save=whole, task_type="CAUSAL_LM")
    keywords = {"train_dataset": make_rows(4, "messages"), "peft_config": config}
    trainer = train_sft(
        load(model) if is_loaded else model, keywords=keywords, chat_template_path="donor"
    )
    trainer.save_model()
    ids = torch.tensor([tokenizer.encode("a<|end|>b")])
    expected = load("out/run-1/model")(ids).logits
    for trained in (trainer.model, peft.AutoPeftModelForCausalLM.from_pretrained("out")):
        torch.testing.assert_close(trained(ids).logits, expected)


@pytest.mark.parametrize(("kind", "task"), [("DPO", "CAUSAL_LM"), ("Reward", "SEQ_CLS")])
def test_modules_to_save_mean_what_they_do_in_peft(project, model, kind, task):
    project.set_model("llama", {"tie_word_embeddings": True})
    names = ["lm_head", "classifier"]
    config = peft.LoraConfig(
        modules_to_save=names, ensure_weight_tying=kind == "DPO", task_type=task
    )
    args = getattr(rollmesh.trl, f"{kind}Config")("out", max_steps=1, **SFT)
    rows = make_rows(2, "prompt", "chosen", "rejected")
    trainer = getattr(rollmesh.trl, f"{kind}Trainer")(
        model, args=args, train_dataset=rows, peft_config=config
    )
    trainer.train()
    table = read_tensors(Path("out/run-1/model"))["model.embed_tokens.weight"]
    assert torch.equal(table, project.model.model.embed_tokens.weight) == (kind == "Reward")


def test_the_trained_model_is_pushed_in_private_with_a_card(model, monkeypatch):
    with open_upload_hub(monkeypatch) as hub:
        trainer = train_sft(model, max_steps=1, hub_model_id="tuned")
        assert hub.repos == {}
        trainer.push_to_hub(dataset_name="team/rows")
        args = SFTConfig("adapted", hub_model_id="tuned", **SFT)
        with pytest.raises(InputError, match="holds a whole model"):
            SFTTrainer(model, args, train_dataset=ROWS, peft_config=peft.LoraConfig()).push_to_hub()
    assert trainer.hub_model_id == "me/tuned"
    repo = hub.repos["me/tuned"]
    assert repo.private
    assert b"team/rows" in repo.files["README.md"]
    assert repo.files["model.safetensors"] == Path("out/run-1/model/model.safetensors").read_bytes()


def test_a_notebook_trains_inside_its_event_loop_and_sees_completions(model, capsys):
    def weather(city: str) -> str:
        """Tells the weather.

        Args:
            city: Where.
        """

    async def cell():
        args = GRPOConfig("out", max_steps=1, log_completions=True, log_unique_prompts=True, **GRPO)
        rows = make_rows(2, "prompt", chat=True)
        tokenizer = tiny.make_tokenizer(template="{{ tools[0].function.name }}" + tiny.TEMPLATE)
        GRPOTrainer(model, sum_of_ids, args, rows, None, tokenizer, tools=[weather]).train()

    asyncio.run(cell())
    assert capsys.readouterr().err.count("a sample of step 1") == 2
    assert '"prompt": "weather' in Path("out/run-1/samples.jsonl").read_text()


def sample_with(model, kind, **settings):
    config, trainer = (getattr(rollmesh.trl, kind + each) for each in ("Config", "Trainer"))
    args = config("out", max_steps=1, **GRPO, **settings)
    trainer(model, sum_of_ids, args, make_rows(2, "prompt")).train()
    return list(read_log(Path("out/run-1/samples.jsonl")))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("GRPO", {"min_p": 1.0}), ("RLOO", {"generation_kwargs": {"min_p": 1.0}})],
)
def test_a_min_p_of_1_leaves_only_the_likeliest_token(model, kind, settings):
    samples = sample_with(model, kind, **settings)
    assert {value for each in samples for value in each["logprobs"]} == {0}


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_completions_match_the_structured_outputs_regex(model, kind):
    samples = sample_with(model, kind, vllm_structured_outputs_regex="[ab]{3}c")
    assert [bool(re.fullmatch("[ab]{3}c", each["completion"])) for each in samples] == [True] * 8


def test_rewards_of_any_kind_run_in_this_process_on_the_whole_batch(project, model):
    lock, calls = threading.Lock(), []

    def stateful(completions, trainer_state, note, **_):
        with lock:
            calls.append(
                (
                    len(completions),
                    trainer_state.global_step,
                    len(trainer_state.log_history),
                    note[0],
                )
            )
        return [None] * len(completions)

    async def later(completions, **_):
        return [2.0] * len(completions)

    classifier = tiny.make_classifier(project.model)
    trainer = GRPOTrainer(
        model,
        [stateful, later, functools.partial(sum_of_ids), classifier],
        GRPOConfig(
            "out", max_steps=2, reward_weights=[1, 0.5, 1, 0], report_to="tensorboard", **GRPO
        ),
        make_rows(4, "prompt").add_column("note", ["n"] * 4),
        reward_processing_classes=[None, None, None, tiny.make_tokenizer()],
    )
    trainer.train()
    assert calls == [(8, 0, 0, "n"), (8, 1, 1, "n")]
    logs = trainer.state.log_history[0]
    assert logs["reward"] == pytest.approx(1 + logs["rewards/sum_of_ids/mean"])
    assert logs["completions/max_terminated_length"] <= logs["completions/max_length"]
    assert b"train/rewards/later/mean" in next(Path("out/runs").rglob("events*")).read_bytes()


def test_an_environment_gives_the_prompts_and_the_rewards(model):
    class Counter:
        def reset(self, **_):
            self.count = 3
            return "count:"

        def add(self, step: int) -> int:
            """Adds to the count.

            Args:
                step: how much to add.
            """
            self.count += step
            return self.count

        def get_reward(self):
            return self.count

    trainer = GRPOTrainer(
        model,
        lambda environments, **_: [each.count for each in environments],
        GRPOConfig("out", max_steps=1, **GRPO),
        environment_factory=Counter,
    )
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 6
    assert (
        "count:"
        in json.loads(Path("out/run-1/samples.jsonl").read_text().splitlines()[0])["prompt"]
    )


SCRIPT = """
from rollmesh.trl import SFTConfig, SFTTrainer

settings = dict(per_device_train_batch_size=1, learning_rate=1e-2, use_cpu=True, bf16=False)
args = SFTConfig("launched", max_steps=2, **settings)
trainer = SFTTrainer("model", args, train_dataset={rows})
trainer.train()
trainer.save_model()
trainer.accelerator.print("steps", trainer.state.global_step)
"""


def test_accelerate_launches_processes_that_share_the_batch(model):
    Path("script.py").write_text(SCRIPT.format(rows=ROWS.to_list()))
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0"
    output = subprocess.check_output(
        [sys.executable, *launch.split(), "script.py"], text=True, timeout=120
    )
    assert output == "steps 2\n"
    alone = train_sft(model, max_steps=2)
    assert truth.flatten(load("launched")) == pytest.approx(truth.flatten(alone.model), abs=1e-4)
