"""Large jobs that `rollmesh plan` fits on one GPU, and the cards that it knows."""

import json

import pytest
from typer.testing import CliRunner

from rollmesh import InputError
from rollmesh.cli import app
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.gpus import find_gpu

QWEN2_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
# This is how Qwen3 is configured for 128K tokens.
YARN = {
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
}
QWEN3_30B_A3B = QWEN3_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
QLORA = ("quantization=int4", "lora.rank=16")


@pytest.fixture
def plan(tmp_path):
    """Runs `rollmesh plan` for sequences of `tokens`, of which a prompt is a quarter."""

    def run(config, cluster, tokens, *arguments):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        sizes = {"prompt_tokens": tokens // 4, "completion_tokens": tokens - tokens // 4}
        (tmp_path / "recipe.yaml").write_text(json.dumps({"model": "model", "plan": sizes}))
        command = ["plan", str(tmp_path / "recipe.yaml"), f"--cluster={cluster}", *arguments]
        return CliRunner().invoke(app, command)

    return run


@pytest.mark.quick
@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
@pytest.mark.parametrize(
    ("config", "cluster", "tokens", "settings"),
    [
        pytest.param(QWEN2_7B, "H100", 2048, (), id="all of 7B on an H100"),
        pytest.param(QWEN3_8B, "4090", 32768, QLORA, id="8B at 32K on 24 GB"),
        pytest.param(QWEN3_8B | YARN, "H100", 131072, QLORA, id="8B at 128K on an H100"),
        pytest.param(QWEN3_30B_A3B, "4090", 2048, QLORA, id="30B-A3B at 2K on 24 GB"),
    ],
)
def test_a_large_job_fits_one_gpu(plan, config, cluster, tokens, settings, algorithm):
    result = plan(config, cluster, tokens, f"algorithm={algorithm}", *settings, "--json")
    assert result.exit_code == 0, result.stderr
    chosen = json.loads(result.stdout)
    assert chosen["peak_memory_gib"] < find_gpu(cluster).memory_gb
    assert chosen["host_memory_gib"] < chosen["cluster_host_memory_gib"]
    assert chosen["calls"]["train"]["quantization"] == ("int4" if settings else "none")


def test_the_table_shows_how_memory_is_saved_and_its_placement_can_be_pasted(plan):
    pins = "{cp: 2, micro_batch_tokens: 4096, offload_optimizer: true, offload_activations: true}"
    job = (QWEN3_8B, "2x3090", 32768, "algorithm=sft", *QLORA)
    table = plan(*job, f"placement.train={pins}").stdout
    for text in (
        "  cp  ",
        "int4 chunks",
        "offload_optimizer",
        "of host memory",
        "Nothing is measured",
    ):
        assert text in table
    chosen = json.loads(plan(*job, f"placement.train={pins}", "--json").stdout)
    pasted = json.loads(plan(*job, f"placement={json.dumps(chosen['placement'])}", "--json").stdout)
    assert pasted["placement"] == chosen["placement"]
    assert pasted["calls"] == chosen["calls"]


def test_a_plan_says_if_it_is_for_shorter_sequences_than_were_asked_for(plan):
    result = plan(QWEN3_8B, "8xH100", 131072, "algorithm=sft", "lora.rank=16")
    assert "the model has 40,960 positions" in " ".join(result.stderr.split())


def test_quantisation_is_suggested_and_never_chosen(plan):
    result = plan(QWEN3_30B_A3B, "4090", 2048, "algorithm=sft", "lora.rank=16")
    assert result.exit_code == 2
    assert "quantization: int4" in result.stderr


def test_offloading_must_fit_the_hosts_memory(plan, tmp_path):
    (tmp_path / "cluster.yaml").write_text("nodes: [{gpu: H100, gpus: 1, host_memory_gb: 32}]")
    assert plan(QWEN2_7B, tmp_path / "cluster.yaml", 2048, "algorithm=sft").exit_code == 2


@pytest.mark.parametrize(
    ("name", "chip", "memory"),
    [
        ("NVIDIA GeForce RTX 3090", "3090", 24),
        ("rtx5090", "5090", 32),
        ("A10", "A10", 24),
        ("NVIDIA A10G", "A10G", 24),
        ("NVIDIA A100-SXM4-40GB", "A100", 40),
        ("L4", "L4", 24),
        ("L40S", "L40S", 48),
        ("Tesla T4", "T4", 16),
    ],
)
def test_a_card_is_found_by_a_whole_word_of_its_name(name, chip, memory):
    assert (find_gpu(name).chip, find_gpu(name).memory_gb) == (chip, memory)
    cluster = ClusterSpec(f"2x4x{name}")
    assert (cluster.size, cluster.has_own_kernels) == (8, chip != "T4")


@pytest.mark.parametrize("name", ["L40", "2x4080", "A1000", "RTX 4090 Laptop GPU", "T400"])
def test_an_unknown_card_is_answered_with_the_list(name):
    with pytest.raises(InputError, match=r"not known\. Name one of A100, .*T4, 3090, 4090, 5090"):
        ClusterSpec(name)
