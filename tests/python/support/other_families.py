"""Tiny random models of any causal language model in transformers, made by shrinking its config."""

import dataclasses
import re

import pytest
import torch
import transformers

import rollmesh
import tiny
from projects import read_tensors

# The step is so large that rounding the weights barely affects the gradient recovered from it.
RATE = 1024

# The first pattern that matches a key gives its value, if the key's default is a number.
_SIZES = {
    r".*vocab_size(_per_layer_input)?": tiny.VOCABULARY,
    r"hidden_size|n_embd|d_model|emb_dim|embedding_dim|word_embed_proj_dim|ple_embed_dim": 32,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|num_blocks": 4,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 128,
    r"original_max_position_embeddings|max_target_positions": 128,
    r".*num_key_value_heads|num_kv_heads|linear_num_key_heads|kv_n_heads": 2,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"(.*_)?(n|num)_(.*_)?heads?|.*attention_heads|num_query_groups": 4,
    r"qk_head_dim": 16,
    r".*head_dim|d_head|dim_head|mamba_d_head|kv_channels|attention_head_size": 8,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|feed_forward_size)|dff|d_inner|dim_ff": 48,
    r".*_rank|hc_lowrank|.*embedding_size|.*embed_dim|router_hidden_size|hidden_size_per.*": 16,
    r"n_routed_experts|num_experts|num_local_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|o_groups": 2,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size": 6,
    r"rotary_dim": 4,
    r"n_(input|recurrent|output)_layers": 2,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|split_ngram_parts": 64,
}
_HYBRID = ["linear_attention", "full_attention"] * 2
_TWO_KINDS = ["sliding_attention", "full_attention"] * 2
# What the patterns cannot know. Most of it gives a hybrid both kinds of layer.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": _TWO_KINDS},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"dim_model_base": 32},
    "ministral": {"head_dim": 8},
    "moshi": {"audio_vocab_size": 16},
    "nemotron": {"num_key_value_heads": 2},
    "rwkv": {"rescale_every": 0},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    # transformers zeroes the padding token's row of this family's embedding on loading.
    "youtu": {"pad_token_id": None},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(config_class, **settings):
    """Returns the keywords that make a tiny config of that class."""
    sizes = {}
    for field in dataclasses.fields(config_class):
        key = field.name
        section = config_class.sub_configs.get(key)
        if section and section is not transformers.AutoConfig:
            sizes[key] = shrink(section)
        elif key == "is_decoder":
            sizes[key] = True
        elif re.fullmatch(r"(bos|eos|pad)_token_id", key):
            sizes[key] = getattr(tiny, key[:3].upper())
        elif type(field.default) is int and field.default > 0:
            found = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
            sizes[key] = next(found, field.default)
    if re.search("roberta|camembert|data2vec|xmod", config_class.model_type):
        # In these, a sampled padding token gets one position with a cache and another without.
        sizes["pad_token_id"] = tiny.VOCABULARY - 1
    if sizes.get("kv_lora_rank") and "num_key_value_heads" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return sizes | _SETTINGS.get(config_class.model_type, {}) | settings


def make_config(model_type, **settings):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**shrink(config_class, **settings))


def make_model(model_type, **settings):
    """Returns a model whose every parameter is random, as is each float buffer that is saved."""
    config = make_config(model_type, **settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 5_000_000:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    parameters = set(model.parameters())
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        # MiniMax's buffers are computed from each other, and its cache relies on that.
        if tensor.is_floating_point() and (tensor in parameters or model_type != "minimax"):
            # Vectors stay near their initial values, which are valid gains and rates of decay.
            is_matrix = tensor.ndim > 1 and tensor in parameters
            tensor.data = torch.randn_like(tensor) * 0.15 + (0 if is_matrix else tensor.data)
    return model


def save(model, folder):
    """Saves a model with a tokenizer, and returns what transformers loads from that folder."""
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return load(folder)


def load(folder):
    """Loads a model, and fails if the folder lacks one of its tensors."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def list_stored(folder):
    return {name: (each.shape, each.dtype) for name, each in read_tensors(folder).items()}


def take_grpo_step(folder, output, **settings):
    """Samples, trains once by SGD at `RATE`, and saves. Returns the samples and the metrics."""
    with rollmesh.Policy(
        folder,
        max_prompt_tokens=40,
        model_impl="transformers",
        sampling={"max_new_tokens": 8},
        **{"optimizer": {"name": "sgd", "lr": RATE, "max_grad_norm": 0}, "dtype": "float32"}
        | {"device": "cpu"}
        | settings,
    ) as policy:
        groups = policy.sample(["a", "the quick brown fox jumps", "the quick cat"], 3)
        samples = [sample for group in groups for sample in group]
        for index, sample in enumerate(samples):
            sample.advantage = (index * 5 % 7 - 3) / 3
        metrics = policy.train(samples)
        policy.save(output)
    return samples, metrics


def score(model, sample):
    ids = torch.tensor([sample.prompt_ids + sample.completion_ids])
    logits = model(ids, use_cache=False).logits[0, len(sample.prompt_ids) - 1 : -1]
    log_probs = logits[:, : tiny.KNOWN_IDS].log_softmax(-1)
    return log_probs.gather(-1, torch.tensor(sample.completion_ids)[:, None])[:, 0]


def assert_step_matches_autograd(model, trained, samples, metrics):
    """Checks the sampler's log-probabilities, and the change from `model` to `trained`."""
    scores = [score(model, sample) for sample in samples]
    for sample, expected in zip(samples, scores, strict=True):
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
    assert metrics["logprob_gap"] < 2e-4
    losses = [-sample.advantage * each for sample, each in zip(samples, scores, strict=True)]
    torch.cat(losses).mean().backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    norm = torch.cat([each.flatten() for each in grads.values()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-3)
    after = trained.state_dict()
    for name, before in model.state_dict(keep_vars=True).items():
        if before.grad is None:
            assert after[name].equal(before), name
        else:
            error = ((before - after[name]) / RATE - before.grad).norm()
            assert error < 2e-3 * before.grad.norm() + 1e-6 * norm, name


def check_grpo_step(model, path, **settings):
    """One GRPO step must match autograd, and be saved under the source's names and shapes."""
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
    model = save(model, path / "model")
    for name in frozen:  # loading makes fixed tables of positions trainable
        model.get_parameter(name).requires_grad_(False)
    samples, metrics = take_grpo_step(path / "model", path / "trained", **settings)
    assert list_stored(path / "trained") == list_stored(path / "model")
    assert_step_matches_autograd(model, load(path / "trained"), samples, metrics)


def check_lora_step(model, path, **settings):
    """One GRPO step of LoRA must match PEFT's, and the merged model must equal PEFT's model."""
    import peft

    save(model, path / "model")
    samples, metrics = take_grpo_step(
        path / "model", path / "trained", lora={"rank": 2, "alpha": 4}, **settings
    )

    def load_adapted():
        base = load(path / "model")
        return peft.PeftModel.from_pretrained(base, path / "trained/adapter", is_trainable=True)

    # B starts at zero, so the first step leaves A as it was.
    start, trained = load_adapted().eval(), load_adapted().eval()
    for name, parameter in start.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    for module in start.modules():
        if isinstance(module, peft.tuners.trainable_tokens.TrainableTokensLayer):
            rows = module.get_base_layer().weight[module.token_indices["default"]]
            module.trainable_tokens_delta["default"].data.copy_(rows)
    assert_step_matches_autograd(start, trained, samples, metrics)
    merged = load(path / "trained").state_dict()
    for name, expected in trained.merge_and_unload().state_dict().items():
        torch.testing.assert_close(merged[name], expected, rtol=1e-4, atol=1e-4, msg=name)
