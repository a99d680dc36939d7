"""Plans and forecasts for described clusters, made from a model config alone."""

import json
import random
import re
import types

import pytest

from rollmesh import InputError
from rollmesh._engine import core
from rollmesh.config.recipe_file import load_recipe
from rollmesh.models.pretrained import Pretrained
from rollmesh.planning.calibration import describe_device
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.plan_summary import write_table
from rollmesh.trainer.dry_run import plan_from_sizes, run_plan

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
QWEN_7B = LLAMA_8B | {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
SIZES = "model: large\nbatch: {rows: 128}\nplan: {prompt_tokens: 512, completion_tokens: 512}\n"


@pytest.fixture
def plan(tmp_path):
    """Plans a run of an 8B model from its config alone, with no data and no reward."""
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "sizes.yaml").write_text(SIZES)
    return lambda cluster, *overrides: run_plan(
        load_recipe(tmp_path / "sizes.yaml", overrides, to_plan=True), cluster, None
    )


def test_a_teacher_is_planned_from_its_config_and_its_head_counts_on_the_trainer(plan, tmp_path):
    (tmp_path / "teacher").mkdir()
    (tmp_path / "teacher/config.json").write_text(json.dumps(LLAMA_8B | {"hidden_size": 8192}))
    fixed = "placement={train: {workers: [0, 1, 2, 3], tp: 4}, generate: {workers: [4]}}"
    teacher = (f"teacher={tmp_path / 'teacher'}", "placement.teacher.workers=[5]")
    grpo = plan("1x8xH100", fixed)["calls"]
    distill = plan("1x8xH100", fixed, "algorithm=distill", *teacher)["calls"]
    head_gib = LLAMA_8B["vocab_size"] * 8192 * 2 / 4 / 2**30
    added = distill["train"]["resident_gib"] - grpo["train"]["resident_gib"]
    assert added == pytest.approx(head_gib, rel=0.01)
    assert distill["teacher"]["seconds"] > 0
    quantized = plan("1x8xH100", fixed, "algorithm=distill", *teacher, "quantization=int4")["calls"]
    added = quantized["train"]["resident_gib"] - grpo["train"]["resident_gib"]
    assert added == pytest.approx(head_gib * 8.5 / 16, rel=0.01)  # a head is int8


@pytest.mark.quick
@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "dpo", "sft", "reward"])
def test_a_config_is_enough_and_the_plan_can_be_pasted(plan, algorithm):
    chosen = plan("2x8xH100", f"algorithm={algorithm}")
    assert 0 < chosen["lower_bound_seconds"] < chosen["step_seconds"]
    assert chosen["step_seconds"] <= 1.02 * chosen["one_layout_seconds"]
    assert 8e9 * 16 / 16 / 2**30 < chosen["peak_memory_gib"] < 80
    pasted = plan(
        "2x8xH100", f"algorithm={algorithm}", f"placement={json.dumps(chosen['placement'])}"
    )
    assert pasted["placement"] == chosen["placement"]
    assert pasted["step_seconds"] == pytest.approx(chosen["step_seconds"])


def test_more_and_better_gpus_are_faster_and_a_given_placement_is_kept(plan):
    steps = [plan(cluster)["step_seconds"] for cluster in ("8xA100", "8xH100", "32xH100")]
    assert steps == sorted(steps, reverse=True)
    pinned = plan("2x8xH100", "placement.generate={workers: [0, 1, 2, 3], tp: 2}")["placement"]
    assert (pinned["generate"]["workers"], pinned["generate"]["tp"]) == ([0, 1, 2, 3], 2)


def test_each_remedy_in_an_out_of_memory_error_makes_the_plan_fit(plan):
    with pytest.raises(InputError, match=r"lora: \{rank: 16\}.*; (\d+) workers") as caught:
        plan("1xA100-40GB")
    workers = str(caught.value).rpartition("; ")[2].split()[0]
    assert plan("1xA100-40GB", "lora.rank=16")["peak_memory_gib"] < 40
    assert plan(f"{workers}xA100-40GB")["peak_memory_gib"] < 40


def test_max_prompt_tokens_caps_the_assumed_prompt_length(plan):
    cut = plan("8xH100", "data.max_prompt_tokens=64")
    assert cut["step_seconds"] == plan("8xH100", "plan.prompt_tokens=64")["step_seconds"]


MIXTRAL = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


def test_experts_cost_their_total_memory_and_their_active_time(plan, tmp_path):
    layout = "placement.generate={workers: [0, 1, 2, 3], tp: 4}"
    alone = ("lora.rank=16", "batch={rows: 1, samples: 2}", layout, "placement.train.tp=8")
    dense = plan("8xH100", *alone)["calls"]
    (tmp_path / "large/config.json").write_text(json.dumps(MIXTRAL))
    sparse = plan("8xH100", *alone)["calls"]
    # Mixtral has 5.8 times the weights, and a token uses 1.7 times as many.
    assert 5.5 < sparse["train"]["resident_gib"] / dense["train"]["resident_gib"] < 6.2
    assert 1 < sparse["generate"]["seconds"] / dense["generate"]["seconds"] < 2


def test_a_balancing_loss_costs_a_forward_pass(plan, tmp_path):
    (tmp_path / "large/config.json").write_text(json.dumps(MIXTRAL))
    settings = ("algorithm=sft", "placement.train={tp: 8, recompute: false}")
    plain, balanced = (
        plan("8xH200", *settings, f"loss.router_aux_loss_coef={each}") for each in (0, 0.01)
    )
    assert 1.25 < balanced["step_seconds"] / plain["step_seconds"] < 1.45


def test_a_micro_batch_grows_with_the_experts_that_share_its_tokens(plan, tmp_path):
    def plan_tokens(experts):
        config = MIXTRAL | {"num_local_experts": experts, "num_hidden_layers": 1}
        (tmp_path / "large/config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
        return plan("1xH200", "algorithm=sft")["placement"]["train"]["micro_batch_tokens"]

    assert plan_tokens(8) < 512 * 256 / 2 <= plan_tokens(256)


def test_ep_divides_the_experts_memory_and_is_chosen_where_it_helps(plan, tmp_path):
    config = MIXTRAL | {
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "intermediate_size": 512,
    }
    (tmp_path / "large/config.json").write_text(json.dumps(config))
    sizes = [
        plan("8xH200", "algorithm=sft", "lora={rank: 1}", f"placement.train={layout}")
        for layout in ("{ep: 1, shard_weights: false}", "{ep: 4, shard_weights: false}")
    ]
    saved = sizes[0]["calls"]["train"]["resident_gib"] - sizes[1]["calls"]["train"]["resident_gib"]
    assert saved == pytest.approx(0.75 * 32 * 128 * 3 * 4096 * 512 * 2 / 2**30, rel=0.02)
    (tmp_path / "large/config.json").write_text(json.dumps(MIXTRAL))
    chosen = plan("4x8xH100", "batch.rows=512", "loss.kl=0.01")
    assert any(call["ep"] > 1 for call in chosen["placement"].values())
    assert "  ep  " in write_table(chosen)
    assert_possible(chosen)


def assert_possible(chosen):
    step = chosen["step_seconds"] * (1 + 1e-9)
    assert step >= chosen["lower_bound_seconds"]
    assert (chosen["one_layout_seconds"] or step) >= chosen["lower_bound_seconds"]
    for worker in range(chosen["workers"]):
        own = [name for name, call in chosen["placement"].items() if worker in call["workers"]]
        assert step >= sum(chosen["calls"][name]["seconds"] for name in own)


def test_staleness_on_one_gpu_does_not_overlap_generation_and_training(plan, tmp_path):
    (tmp_path / "large/config.json").write_text(json.dumps(QWEN_7B))
    assert_possible(plan("1xH100", "lora.rank=16", "max_staleness=1"))


@pytest.mark.parametrize("seed", range(15))
def test_no_forecast_is_under_its_bound_or_under_the_calls_that_share_a_worker(plan, seed):
    draw = random.Random(seed).choice
    algorithm = ["grpo", "ppo", "dpo", "grpo", "sft", "grpo", "ppo", "reward"][seed % 8]
    cluster = draw(["1xH200", "2xH100", "3xA100", "4xL40S", "8xH100", "2x4xB200"])
    settings = [f"algorithm={algorithm}", f"batch.rows={draw([2, 16, 256])}"]
    settings += ["lora.rank=16"] if not cluster.endswith("B200") else []
    if algorithm in ("grpo", "ppo"):
        settings += [
            f"max_staleness={draw([0, 1, 1, 2, 3, 8])}",
            f"batch.updates={draw([1, 2])}",
            f"loss.kl={draw([0, 0.1])}",
            f"sampling.max_new_tokens={draw([16, 2048])}",
        ]
    assert_possible(plan(cluster, *settings))


@pytest.mark.parametrize(
    ("algorithm", "limits", "longest"),
    [
        ("sft", ["data.max_tokens=32768"], 32768),
        ("sft", [], 512 + 7000),
        ("dpo", ["data.max_tokens=16384"], 2 * 16384 - 1),
        ("reward", ["data.max_tokens=16384"], 2 * 16384 - 1),
        # A sample's last token is never fed to the model.
        ("grpo", ["data.max_prompt_tokens=20000", "sampling.max_new_tokens=9000"], 28999),
    ],
)
def test_the_longest_row_decides_on_chunks_whatever_the_mean_lengths(
    plan, algorithm, limits, longest
):
    settings = (f"algorithm={algorithm}", "plan.completion_tokens=7000", "lora.rank=16", *limits)
    for tokens in (longest, longest - 1):
        chosen = plan("1xH200", *settings, f"placement.train.micro_batch_tokens={tokens}")
        assert chosen["calls"]["train"]["cuts_sequences"] == (tokens < longest)


def test_weights_between_gpus_are_priced_as_transfers_over_their_link(plan, tmp_path):
    apart = ["placement={train: {workers: [0]}, generate: {workers: [1]}}", "optimizer.name=sgd"]
    recipe = load_recipe(tmp_path / "sizes.yaml", apart, to_plan=True)
    events = plan_from_sizes(recipe, ClusterSpec("2xH200")).planner.forecast.timeline.events
    (reshard,) = [event for event in events if event.activity == core.Activity.reshard]
    # The 16 GB of weights get 80 GB/s of NVLink's 450, and still beat crossing PCIe even once.
    assert 16e9 / 80e9 < reshard.end - reshard.start < 16e9 / 25e9


def test_collectives_between_nodes_are_priced_at_the_networks_bandwidth(plan, tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text("nodes: [{gpu: B200, count: 2, gpus: 1, network_gbit: 1}]")
    seconds = plan(str(path), "algorithm=sft", "placement.train.dp=2")["step_seconds"]
    # Each worker sends half of the float32 gradients, and then its half of the bfloat16 weights.
    sending = 8e9 * (4 + 2) / 2 / (1e9 / 8)
    assert 0.7 * sending < seconds < 2 * sending


def test_pinned_memory_is_rounded_as_torch_does_and_must_fit_the_host(plan, tmp_path):
    settings = ("loss.kl=0.1", "optimizer.name=sgd", "placement.reference.offload=true")
    pins = ("placement.train.offload=false", *settings)
    # Each of the 32 layers is rounded up from 416 to 512 MiB. The embedding and the head add 2 GiB.
    assert plan("1xB200", *pins)["host_memory_gib"] == pytest.approx(32 / 2 + 2, abs=0.01)
    path = tmp_path / "cluster.yaml"
    path.write_text("nodes: [{gpu: B200, gpus: 1, host_memory_gb: 18}]")  # The weights are 15 GiB.
    with pytest.raises(InputError, match=r"20\.00 GiB of free host memory.*18\.00 GiB"):
        plan(str(path), *pins)


def test_a_gpu_is_not_forecast_to_beat_the_rate_that_the_probe_measured(tmp_path):
    tokens, hidden, wide, flops, bandwidth = 3072, 3072, 8192, 600e12, 2.5e12
    speeds = dict.fromkeys(("attention_flops", "decoding_flops", "logits", "weights"), 1e18) | {
        "flops": flops,
        "narrow_flops": 16 * bandwidth,
        "bandwidth": bandwidth,
        "host_link": 25e9,
        "wide_tokens": tokens,
        "narrow_tokens": 16,
        "inputs": hidden,
        "outputs": wide,
    }
    flags = {"is_fused": False, "is_exact": False}
    devices = types.SimpleNamespace(
        type="cuda",
        free_bytes=2**40,
        host_bytes=0,
        efficient_tokens=1,
        threads=1,
        attention_panel=0,
        **flags,
    )
    nodes = core.NodeGroup(describe_device(devices, speeds, 1, 2, 2**40), 1, 1)
    # The model's matmuls have about the probe's shapes. The rest of a layer adds about a quarter.
    shape = {"hidden_size": hidden, "intermediate_size": wide, "num_key_value_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | shape | {"vocab_size": 8}))
    model = Pretrained(str(tmp_path)).model
    call = core.ModelCall("train", core.CallKind.train, model, core.PinnedSettings(), "", 0, 0)
    sft = core.GraphSettings(core.GraphKind.offline)
    workload = core.Workload(64, 1, tokens, 1, tokens, 1, True, 0, False, False, 1, sft)
    seconds = core.find_plan(core.Problem([call], workload, [nodes], False)).timeline.step_seconds
    work = 6 * 64 * tokens * 32 * hidden * (4 * hidden + 3 * wide)
    assert 0.7 < work / seconds / flops < 0.9


def test_a_cluster_file_mixes_nodes(plan, tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text("nodes:\n- {gpu: H100}\n- {gpu: A100, count: 4, gpus: 4}\n")
    mixed = plan(str(path), "max_staleness=1")
    assert mixed["workers"] == 24
    assert mixed["step_seconds"] < plan("8xH100", "max_staleness=1")["step_seconds"]
    path.write_text("nodes:\n- {gpu: H100, cuont: 2}\n")
    with pytest.raises(InputError, match=r"nodes\.0\.cuont"):
        ClusterSpec(str(path))


OLD_GPU = (
    "{gpu: V100, gpus: 1, compute_capability: 7.0, tflops: 125, memory_gb: 80, memory_gb_s: 900, "
    "link_gb_s: 150, network_gbit: 100}"
)


@pytest.mark.parametrize(
    ("other", "note"),
    [
        ("{gpu: H200, gpus: 1}", None),
        ("{gpu: A100, gpus: 1}", "are of several generations"),
        (OLD_GPU, "run the reference kernels"),
    ],
)
def test_only_one_recent_generation_of_gpus_is_exact(plan, tmp_path, other, note):
    path = tmp_path / "cluster.yaml"
    path.write_text(f"nodes: [{{gpu: H100, gpus: 1}}, {other}]")
    settings = ("lora.rank=16", "batch.rows=2", "sampling.max_new_tokens=512")
    both = "workers: [0, 1], pp: 2"
    reuse = f"placement={{generate: {{{both}}}, train: {{{both}, reuse_tokens: 1000}}}}"
    chosen = plan(str(path), *settings)
    assert chosen["is_exact"] == (note is None)
    assert chosen["dtype"] == ("float32" if other == OLD_GPU else "bfloat16")
    if note is None:
        assert "rounding" not in write_table(chosen)
        assert plan(str(path), *settings, reuse)["placement"]["train"]["reuse_tokens"] == 1000
    else:
        assert note in write_table(chosen)
        with pytest.raises(InputError, match=r"placement\.train\.reuse_tokens"):
            plan(str(path), *settings, reuse)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("8xV100", "not known"), ("4096x8xH100", "at most 16,384"), ("none.yaml", "No such file")],
)
def test_an_invalid_cluster_is_refused(name, reason):
    with pytest.raises(InputError, match=reason):
        ClusterSpec(name)


def test_a_faster_layout_that_is_passed_over_is_explained(plan):
    chosen = plan("2x8xH100")
    step = chosen["step_seconds"]
    assert "as fast" not in write_table(chosen | {"one_layout_seconds": step})
    assert "2.00x as fast" in write_table(chosen | {"one_layout_seconds": 2 * step})
    assert "It is not chosen" in write_table(chosen | {"one_layout_seconds": 0.9 * step})


def test_a_long_run_is_forecast_in_the_words_that_people_use(plan):
    chosen = plan("1xH100", "algorithm=sft", "lora.rank=8", "batch.rows=40000", "steps=500")
    table = write_table(chosen)
    assert re.search(r"take \d+ days.* in all, at [\d,]+ tokens a second", table)
    assert "e+" not in table
    assert "as fast" not in write_table(chosen | {"one_layout_seconds": 2 * chosen["step_seconds"]})
    assert "needs `steps`" in write_table(plan("8xH100", "algorithm=sft", "epochs=2"))
