"""Any mesh and layout for any call gives the result of one worker."""

import itertools
import json
import random
import shutil

import pytest
import transformers

import rollmesh
import tiny
import truth
from projects import PLAIN_STEP, WORKERS, Run

# The numbers of layers and of token ids (47) are prime, so pp and tp never split them evenly.
SIZES = {"num_hidden_layers": 5, "num_attention_heads": 6, "hidden_size": 48}


def draw_call(rng, tp=None):
    tp = tp or rng.choice([1, 1, 2, 2, 3, 4, 5, 6])
    pp = rng.randint(1, min(SIZES["num_hidden_layers"], WORKERS // tp))
    dp = rng.randint(1, WORKERS // (tp * pp))
    return {
        "workers": rng.sample(range(WORKERS), dp * pp * tp),
        "tp": tp,
        "pp": pp,
        "micro_batch_tokens": rng.choice([46, 60, 500]),
        "offload": rng.random() < 0.3,
    }


def draw_placement(rng):
    train = draw_call(rng)
    sharding = rng.choice([{}, {}, {"shard_gradients": True}, {"shard_weights": True}])
    generate = rng.choice([train, draw_call(rng), draw_call(rng, train["tp"])])
    return {
        "train": train | sharding | {"recompute": rng.random() < 0.3},
        "generate": generate | {"cache_tokens": rng.choice([80, 1024])},
        "reference": draw_call(rng),
    }


def assert_close_first_step(run, alone, start):
    assert run.column("completion_ids", 1) == alone.column("completion_ids", 1)
    ours, theirs = (list(itertools.chain(*each.column("logprobs", 1))) for each in (run, alone))
    assert ours == pytest.approx(theirs, rel=1e-5, abs=1e-5)
    assert run.metrics[0]["grad_norm"] == pytest.approx(alone.metrics[0]["grad_norm"], rel=1e-5)
    assert run.metrics[0]["trained_tokens"] == alone.metrics[0]["trained_tokens"]
    assert truth.relative_error(run.change(start, 1), alone.change(start, 1)) < 1e-5


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_random_placements_give_the_samples_and_updates_of_one_worker(project, workers, family):
    rng = random.Random(family)
    project.set_model(family, SIZES)
    truncation = {"top_k": rng.choice([0, 20])}
    settings = (
        PLAIN_STEP, "steps=2", "checkpoint.every=1", f"batch.rows={rng.choice([1, 3, 5, 5])}",
        f"loss.kl={rng.choice([0, 0.1, 0.1])}", f"sampling.top_k={truncation['top_k']}",
    )  # fmt: skip
    alone = project.train(*settings)
    for _ in range(6):
        placement = draw_placement(rng)
        print(placement)
        run = project.train(*settings, f"placement={json.dumps(placement)}", on=workers)
        assert_close_first_step(run, alone, project.model)
        assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
        assert run.metrics[0].get("kl", 0) == 0

        updated = run.model(1)
        for sample in (sample for sample in run.samples if sample["step"] == 2):
            kept = truth.kept_ids(updated, sample, tiny.KNOWN_IDS, **truncation)
            expected = truth.log_probs(updated, sample, kept).tolist()
            assert sample["logprobs"] == pytest.approx(expected, abs=2e-4)
        assert run.metrics[1].get("kl", 0) == pytest.approx(alone.metrics[1].get("kl", 0), rel=1e-3)


@pytest.mark.parametrize(("heads", "kv_heads", "tp"), [(28, 4, 8), (4, 2, 4)])
def test_attention_heads_need_not_divide_by_tp(project, workers, heads, kv_heads, tp):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 112}
    project.set_model("qwen2", sizes)
    run = project.train(PLAIN_STEP, f"placement.train.tp={tp}", on=workers)
    assert_close_first_step(run, project.train(PLAIN_STEP), project.model)
    assert run.metrics[0]["logprob_gap"] == 0


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ("train: {tp: 8}", "placement.train.tp is 8, but this model, with 4 attention heads"),
        ("generate: {pp: 4}", "placement.generate.pp is 4, but this model has 2 layers"),
        ("train: {tp: 3}", "a replica takes 3 workers, but the call has 8"),
        ("train: {dp: 2, tp: 2, workers: [0, 1]}", "dp 2, tp 2 and pp 1 take 4 workers"),
        ("train: {workers: [1, 1]}", "names worker 1 twice"),
    ],
)
def test_an_impossible_layout_is_refused_before_weights_load(project, workers, placement, message):
    (project.path / "model/model.safetensors").unlink()
    with pytest.raises(rollmesh.InputError, match=message):
        project.train(f"placement={{{placement}}}", on=workers)


@pytest.mark.quick
@pytest.mark.parametrize("lora", [(), ("lora.rank=2",)])
def test_bfloat16_has_no_logprob_gap_and_a_pasted_plan_repeats_the_run(project, workers, lora):
    project.set_model("qwen3", SIZES)
    settings = ("dtype=bfloat16", "steps=2", "optimizer.lr=1e-2", "sampling.stop=[ab, c]", *lora)
    placement = "{train: {tp: 2, pp: 2, shard_weights: true}, generate: {dp: 1, tp: 3, pp: 2}}"
    run = project.train(*settings, f"placement={placement}", on=workers)
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    plan = json.loads((run.path / "plan.json").read_text())["placement"]
    again = project.train(*settings, f"placement={json.dumps(plan)}", on=workers)
    assert again.samples == run.samples
    assert again.change(run.model()).count_nonzero() == 0


def test_the_pipeline_schedule_is_one_forward_one_backward(project, workers):
    project.set_model("mistral", SIZES)
    placement = "placement.train={dp: 1, pp: 3, micro_batch_tokens: 46, reuse_tokens: 0}"
    run = project.train(placement, "trace=true", "batch.rows=5", on=workers)
    spans = sorted(run.spans(), key=lambda span: span["ts"])
    turns = "".join(
        span["name"][0] for span in spans if span["name"] in ("forward 1", "backward 1")
    )
    count = turns.count("b")
    assert count > 4
    assert turns == "ff" + "bf" * (count - 2) + "bb"


def test_evaluation_leaves_an_offloaded_run_as_it_was(project, workers):
    settings = ("steps=3", "optimizer.lr=1e-2", "loss.kl=0.1", "placement.train={dp: 1, tp: 2}")
    plain = project.train(*settings, on=workers)
    run = project.train(
        *settings, f"data.eval={project.path / 'rows.jsonl'}", "eval.every=1", "checkpoint.every=1",
        "placement.generate={workers: [1, 2], pp: 1, tp: 2}", "trace=true",
        *(f"placement.{call}.offload=true" for call in ("train", "generate", "reference")),
        on=workers,
    )  # fmt: skip
    assert run.samples == plain.samples
    assert run.change(plain.model()).count_nonzero() == 0
    assert {"offload", "restore", "release", "reshard"} <= {span["name"] for span in run.spans()}


def test_an_offloaded_sampler_gets_its_weights_back_after_a_step_with_no_update(project, workers):
    project.set_reward(
        "def score(trainer_state): return [1 if trainer_state.global_step else None] * 4"
    )
    placement = "placement={train: {workers: [0]}, generate: {workers: [1], offload: true}}"
    run = project.train("steps=2", placement, on=workers)
    assert run.samples == project.train("steps=2").samples


def test_a_checkpoint_from_four_workers_resumes_on_three(project):
    project.set_model("llama", SIZES)
    settings = ("optimizer.lr=1e-3", "checkpoint={every: 1, keep: 3}", "device=cpu", "steps=3")
    unbroken = project.train(*settings, "workers=4", "placement.train={tp: 2, pp: 2}")
    copy = shutil.copytree(unbroken.path, project.path / "copy")
    for step in (2, 3):
        shutil.rmtree(copy / f"checkpoints/step-{step:08}")
    placement = "placement={train: {shard_weights: true}, generate: {pp: 3}}"
    rollmesh.train(project.recipe, [*settings, "workers=3", placement, f"output={copy}"])
    resumed = Run(copy, None)
    assert resumed.column("completion_ids") == unbroken.column("completion_ids")
    expected = unbroken.change(project.model)
    assert (resumed.change(project.model) - expected).norm() < 1e-3 * expected.norm()


def test_a_real_model_under_pp_and_tp_matches_one_worker(project, workers):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Without top_k, rounding would soon change which of the many unlikely tokens is sampled.
    sampling = "sampling={max_new_tokens: 4, top_k: 8}"
    settings = (PLAIN_STEP, f"model={name}", "batch.rows=3", sampling)
    start = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    alone = project.train(*settings)
    for axis in ("pp", "tp"):
        run = project.train(*settings, f"placement.train={{dp: 1, {axis}: 2}}", on=workers)
        assert run.metrics[0]["logprob_gap"] == 0
        assert run.column("completion_ids") == alone.column("completion_ids")
        assert truth.relative_error(run.change(start), alone.change(start)) < 1e-4
