"""`rollmesh.Trainer` runs from a program's objects as a recipe runs from files."""

import asyncio
import concurrent.futures
import functools
import importlib.util
import json
import re
import sys
import threading

import datasets
import numpy
import peft
import pytest
import transformers

import rollmesh
from projects import PROMPTS, Run
from trainers import ROWS, make_trainer, read_results

SECRET = "Zq7-made-up-9x"


@pytest.mark.quick
def test_objects_give_the_samples_and_weights_of_the_equivalent_recipe(project):
    expected = project.train("steps=2", "preset=gspo", "loss.entropy=0.01", "optimizer.lr=0.01")
    modulus = 7
    # The reversal gives the data set an index mapping, which its Arrow table does not show.
    shuffled = datasets.Dataset.from_list(ROWS[::-1]).select(range(len(ROWS))[::-1])
    for name, data in (
        ("list", ROWS),
        ("dataset", shuffled),
        ("file", project.path / "rows.jsonl"),
    ):
        trainer = make_trainer(
            project,
            name,
            train_data=data,
            reward=lambda completion_ids: [sum(ids) % modulus for ids in completion_ids],
            steps=2,
            preset="gspo",
            loss=rollmesh.LossConfig(entropy=0.01),
            optimizer={"lr": 0.01},
        )
        assert trainer.train() == {"steps": 2, "model": str(project.path / name / "model")}
        assert read_results(trainer.output) == read_results(expected.path)
        assert [each["loss"] for each in trainer.history] == [
            each["loss"] for each in expected.metrics
        ]
    transformers.AutoModelForCausalLM.from_pretrained(trainer.model_path)


def test_every_kind_of_callable_scores_under_a_name_of_its_own(project):
    def scaled(completions, k, **_):
        return [k] * len(completions)

    async def judge(completions):
        await asyncio.sleep(0)
        return [5] * len(completions)

    class Constant:
        def __init__(self, value):
            self.value = value

        def __call__(self, solution_str):
            return self.value

        def halved(self, completions):
            return [self.value / 2] * len(completions)

    trainer = make_trainer(
        project,
        # A column does not override what a partial has bound.
        train_data=[row | {"k": 100} for row in ROWS],
        reward=[
            lambda completions: [1] * len(completions),
            lambda completions: [2] * len(completions),
            functools.partial(scaled, k=3),
            rollmesh.RewardConfig(function=functools.partial(scaled, k=4), weight=10),
            judge,
            {"function": Constant(6), "weight": -1},
            Constant(14).halved,
            {"function": "regex", "args": {"pattern": "^"}},
        ],
    )
    trainer.train()
    (metrics,) = trainer.history
    assert {key[7:]: value for key, value in metrics.items() if key.startswith("reward/")} == {
        "lambda_1": 1, "lambda_2": 2, "scaled_3": 3, "scaled_4": 4, "judge": 5, "Constant": 6,
        "halved": 7, "regex": 1,
    }  # fmt: skip
    assert metrics["reward"] == 1 + 2 + 3 + 40 + 5 - 6 + 7 + 1


def test_a_function_of_a_module_that_cannot_be_imported_is_copied(project, monkeypatch):
    spec = importlib.util.spec_from_file_location("loaded_by_path", project.path / "reward.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    trainer = make_trainer(project, reward=module.score)
    run = Run(trainer.output, trainer.train())
    assert run.column("reward") == [sum(ids) % 7 for ids in run.column("completion_ids")]


def test_an_environment_and_tools_may_be_objects(project):
    class Game:
        def __init__(self, prize):
            self.prize = prize

        def reset(self, prompt):
            self.bonus = len(prompt)

        def step(self, text):
            return "", self.prize + self.bonus, True

    def add(a: int, offset: int) -> int:
        """Adds a number.

        Args:
            a: A number.
            offset: What is added.
        """
        return a + offset

    template = "{% for t in tools %}{{ t.function.name }} "
    template += "{{ t.function.parameters.properties | join(' ') }}:{% endfor %}"
    template += "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    trainer = make_trainer(
        project,
        reward=None,
        environment=functools.partial(Game, prize=100),
        tools=functools.partial(add, offset=1),
        chat_template=template,
        sampling={"max_new_tokens": 24, "stop": list("abcdefghijklm")},
    )
    run = Run(trainer.output, trainer.train())
    for sample in run.samples:
        assert f"add a:{PROMPTS[sample['row']]}" in sample["prompt"]
        assert sample["reward"] == 100 + len(PROMPTS[sample["row"]])


def test_rows_in_memory_reach_the_reward_as_a_files_would(project):
    def show(completions, meta, log_extra):
        log_extra("meta", [repr(each) for each in meta])
        return list(range(len(completions)))

    meta = {"pair": (numpy.int64(1), numpy.array([0.5])), "text": numpy.str_("a")}
    rows = [{"prompt": "a", "meta": meta}, {"prompt": "b", "meta": float("nan")}]
    trainer = make_trainer(project, train_data=rows, reward=show)
    run = Run(trainer.output, trainer.train())
    assert set(run.column("meta")) == {"{'pair': [1, [0.5]], 'text': 'a'}", "None"}
    assert rows[1]["meta"] is not None


def test_other_collections_give_the_rows_of_a_list(project):
    def list_prompts(name, data):
        trainer = make_trainer(project, name, train_data=data, batch={"rows": 5, "samples": 2})
        return Run(trainer.output, trainer.train()).column("prompt")

    whole = datasets.Dataset.from_list(ROWS)
    renamed = whole.rename_column("prompt", "raw")
    forms = {
        "transform": renamed.with_transform(lambda batch: {"prompt": batch["raw"]}),
        "iterable": whole.to_iterable_dataset(),
        "frame": whole.to_pandas(),
        "parts": [whole.select(range(2)), whole.select(range(2, 5))],
    }
    expected = list_prompts("list", ROWS)
    for name, data in forms.items():
        assert list_prompts(name, data) == expected, name


def test_the_same_code_resumes_and_other_rows_are_refused(project, capfd):
    def start(output, steps, k=7, rows=ROWS):
        def score(completion_ids, k):
            return [sum(ids) % k for ids in completion_ids]

        data, reward = datasets.Dataset.from_list(rows), functools.partial(score, k=k)
        return make_trainer(project, output, steps=steps, train_data=data, reward=reward)

    start("unbroken", 4).train()
    start("resumed", 2).train()
    with pytest.raises(rollmesh.InputError, match=r"`data.train` have changed \(train_data\)"):
        start("resumed", 4, rows=[row | {"note": 1} for row in ROWS]).train()
    trainer = start("resumed", 4)
    trainer.train()
    assert read_results(trainer.output) == read_results(project.path / "unbroken")
    assert [each["step"] for each in trainer.history] == [1, 2, 3, 4]
    shown = capfd.readouterr().err
    assert "resuming from step 2" in shown
    assert "has changed" not in shown
    start("resumed", 5, k=5).train()
    assert "the code in <python: score> has changed" in capfd.readouterr().err


def test_without_an_output_a_trainer_never_resumes_another_run(project, monkeypatch):
    # No comparison of the two programs could tell them apart.
    scale = numpy.array([1.0])

    def train():
        trainer = make_trainer(project, None, reward=lambda prompts: [scale[0]] * len(prompts))
        trainer.train()
        assert trainer.output.parent == project.path / "runs"
        return [each["reward"] for each in trainer.history]

    monkeypatch.chdir(project.path)
    assert train() == [1]
    scale[0] = -1
    assert train() == [-1]


@pytest.mark.parametrize("wrap", [re.compile, lambda text: {text, "other"}], ids=["pattern", "set"])
def test_a_finished_run_says_that_an_edited_reward_trains_nothing(project, capfd, wrap):
    def train(value):
        make_trainer(project, reward=lambda prompts: [len(str(value))] * len(prompts)).train()
        return capfd.readouterr().err

    assert "nothing more is trained" not in train(wrap("a"))
    assert "has changed" not in train(wrap("a"))
    shown = train(wrap("b"))
    assert "has changed" in shown
    assert "nothing more is trained" in shown


def test_a_run_folder_describes_objects_and_holds_no_secret(project, capfd):
    def judge(prompts, api_key, key, log_extra):
        log_extra("used", [api_key, *key[1:]])
        if prompts[0] == "a":
            raise ValueError(f"refused {api_key}")
        return [0, 1, 2, 3]

    row_map = functools.partial(lambda row, token: {"key": token}, token=SECRET[::-1])
    trainer = make_trainer(
        project,
        reward=functools.partial(judge, api_key=SECRET),
        data={"map": row_map},
        batch={"rows": 5, "samples": 4},
    )
    trainer.train()
    assert "refused <hidden>" in capfd.readouterr().err
    stored = [path for path in trainer.output.rglob("*") if path.is_file()]
    for secret in (SECRET, SECRET[::-1]):
        assert [path for path in stored if secret.encode() in path.read_bytes()] == []
    recipe = json.loads((trainer.output / "rollmesh.json").read_text())["run"]["recipe"]
    assert recipe["data"]["train"] == ["<python: train_data>"]
    assert recipe["reward"][0]["function"] == "<python: judge>"
    with pytest.raises(rollmesh.InputError, match=r"`data.train` was a Python object"):
        rollmesh.train(trainer.output / "recipe.yaml")


def test_evaluate_measures_the_starting_model_and_then_the_trained_one(project):
    rows = [{"prompt": prompt, "completion": " zz"} for prompt in PROMPTS]
    trainer = rollmesh.Trainer(
        project.path / "model",
        train_data=rows[:3],
        eval_data=datasets.Dataset.from_list(rows[3:]),
        algorithm="sft",
        data=rollmesh.DataConfig(shuffle=False),
        optimizer=rollmesh.OptimizerConfig(lr=0.01),
        steps=3,
        device="cpu",
        dtype="float32",
        output=project.path / "run",
    )
    before = trainer.evaluate()
    assert not trainer.output.exists()
    result = trainer.train()
    assert result["eval_loss_before"] == before["loss"]
    assert result["eval_loss_after"] == trainer.evaluate()["loss"] < before["loss"]
    assert [each["step"] for each in trainer.eval_history] == [0, 3]
    assert trainer.evaluate(rows)["rows"] == len(rows)


def test_evaluate_gives_the_last_evaluation_of_a_dpo_run(project):
    rows = [{"prompt": prompt, "chosen": " a", "rejected": " b"} for prompt in PROMPTS]
    trainer = make_trainer(project, algorithm="dpo", train_data=rows[:3], eval_data=rows[3:])
    assert trainer.train()["eval_loss_after"] == trainer.evaluate()["loss"]


def test_a_trainer_runs_outside_the_main_thread(project):
    trainer = make_trainer(project, workers=2)
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        assert executor.submit(trainer.train).result()["steps"] == 1


def test_an_unpicklable_reward_is_named_with_what_it_holds(project):
    lock = threading.Lock()

    def guarded(completions):
        with lock:
            return [0] * len(completions)

    with pytest.raises(rollmesh.InputError, match=r"reward guarded .* Create `lock` inside"):
        make_trainer(project, reward=functools.partial(guarded)).train()


def test_a_bad_row_gets_the_error_of_a_file_with_its_index(project):
    rows = [{"prompt": "a"}, {"prompt": None}]
    project.set_rows(rows)
    complaint = project.refusal().partition("line 2")[2]
    assert complaint
    for data in (rows, datasets.Dataset.from_list(rows)):
        with pytest.raises(rollmesh.InputError) as caught:
            make_trainer(project, train_data=data).train()
        assert str(caught.value) == f"train_data, index 1{complaint}"


def make_callback(**hooks):
    return type("Mine", (rollmesh.Callback,), hooks)()


def make_cycle():
    row = {"prompt": "a"}
    row["self"] = row
    return row


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"train_data": None}, "`train_data` is required"),
        ({"train_data": []}, "train_data has no rows"),
        ({"train_data": iter(ROWS)}, "wrap it in `list`"),
        ({"train_data": {"prompt": PROMPTS}}, "a dict for each row"),
        ({"train_data": [*ROWS, "b"]}, "train_data, index 5 is not a dict"),
        ({"train_data": [{"prompt": "a", "x": object()}]}, "index 0 .* object in `x`"),
        ({"train_data": [make_cycle()]}, "index 0 is nested too deeply"),
        (
            {"eval_data": datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS))},
            r"`eval_data` is a DatasetDict. Choose one of its splits \(test\)",
        ),
        ({"data": {"train": "rows.jsonl"}}, "`train_data` and `data.train` are both set"),
        ({"data": ROWS}, "Give the rows as `train_data`"),
        ({"learning_rate": 1}, "Trainer: `learning_rate` is not a known key.*optimizer.lr"),
        ({"reward": lambda texts: []}, "reward lambda takes `texts`"),
        ({"callbacks": [rollmesh.Callback]}, r"Give an instance, Callback\(\)"),
        ({"callbacks": [print]}, "subclass of rollmesh.Callback"),
        ({"callbacks": make_callback(on_log=lambda *_: None)}, "`Mine.on_log` would never be"),
        ({"callbacks": make_callback(on_save=lambda self: None)}, r"arguments \(state, checkpoint"),
        (
            {"callbacks": make_callback(on_step_end=lambda self, args, state, control: None)},
            r"arguments \(state, metrics, samples",
        ),
        ({"lora": peft.LoraConfig(r=4)}, 'PEFT.* lora={"rank"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused_with_a_remedy(project, keywords, message):
    with pytest.raises(rollmesh.InputError, match=message):
        make_trainer(project, **keywords).train()


def test_a_loaded_model_is_refused_with_a_remedy(project):
    with pytest.raises(rollmesh.InputError, match=r"`model` is a loaded .*save_pretrained"):
        rollmesh.Trainer(project.model, train_data=ROWS, reward="exact_match")


def test_every_public_name_exists():
    assert [name for name in rollmesh.__all__ if not hasattr(rollmesh, name)] == []
