"""A served model with gated delta nets reuses saved states, and hands its state over."""

import peft
import torch

import tiny
from served_llm import ENDLESS, IDS, PROMPT, assert_greedy
from servers import serving


def test_prefixes_adapters_and_hand_offs_carry_the_recurrent_state(tmp_path):
    model = tiny.make_model("qwen3_5")
    model.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.make_model("qwen3_5"), config)
    adapted.save_pretrained(tmp_path / "adapter")

    flags = (
        "--stages=prefill=1:tp=2,decode=1:pp=2",
        "--replays=0",
        f"--lora=adapted={tmp_path / 'adapter'}",
    )
    with serving(tmp_path / "model", *flags) as server:
        # The second prompt continues the first, which saved its state after two pages. The next two
        # leave it after one page, where the first of them saves a state for the other.
        for name, text, cached in [
            ("m", PROMPT, 0),
            ("m", PROMPT + " again", 32),
            ("m", PROMPT[:20] + "1" * 20, 0),
            ("m", PROMPT[:20] + "2" * 20, 16),
            ("adapted", PROMPT, 0),
        ]:
            answer = server.complete(
                text,
                ENDLESS,
                model=name,
                temperature=0,
                logprobs=0,
                max_tokens=8,
                n=1 + cached // 32,
            )
            assert answer.usage.prompt_tokens_details.cached_tokens == cached
            for choice in answer.choices:
                assert_greedy(
                    model if name == "m" else adapted, IDS[:1] + tiny.encode(text), choice
                )
        server.await_rest()
