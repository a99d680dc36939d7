"""Training on images gives the log-probabilities and the gradient that transformers does."""

import hashlib
import json
import shutil

import peft
import pytest
import torch
import transformers

import rollmesh
import tiny
import truth
import vision
from kernel_checks import FLOAT32, check_bidirectional_attention
from projects import PLAIN_STEP
from rollmesh._engine import core
from rollmesh.data.images.tokens import find_processor_options
from rollmesh.models.model_files import ModelFiles
from rollmesh.models.pretrained import Pretrained
from rollmesh.planning import vision_tower
from vision import draw, say

# The first two prompts have the same ids, so only their images tell them apart in the caches. The
# third begins as the first does.
PROMPTS = [
    [say("user", draw(0), "what is in this picture")],
    [say("user", draw(1), "what is in this picture")],
    [say("user", draw(0), "what is in this picture and ", draw(2, (16, 40)), " in that")],
    [say("user", "no picture")],
]
ONE_WORKER = "{workers: [0]}"
LAYOUTS = {
    "one worker": {"generate": ONE_WORKER, "train": ONE_WORKER, "reference": ONE_WORKER},
    # Prompts are prefilled in chunks that would end inside images. A group outgrows the KV cache,
    # so samples are preempted.
    "split": {
        "generate": "{workers: [0, 1], pp: 2, micro_batch_tokens: 14, cache_tokens: 160}",
        "train": "{workers: [2, 3, 4, 5], tp: 2, pp: 2, micro_batch_tokens: 112, recompute: true}",
        "reference": "{workers: [6, 7], dp: 2}",
    },
    # The activation cache fills up in the middle of an image.
    "reusing": {
        "generate": ONE_WORKER,
        "train": "{workers: [0], reuse_tokens: 64}",
        "reference": ONE_WORKER,
    },
}


def see(project, model_type):
    return vision.Seeing(model_type, project.path / "model")


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def open_start(seeing, run, has_lora):
    """Returns the model as it was before the run's one step, and its weights after that step."""
    if not has_lora:
        return seeing.model, dict(load(run.path / "model").named_parameters())
    model = peft.PeftModel.from_pretrained(seeing.model, run.path / "adapter", is_trainable=True)
    after = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    return model.eval(), after


def assert_descended(model, loss, after):
    """Checks a step of SGD with a rate of 1, in which the tower stays as it is."""
    loss.backward()
    ours, theirs = [], []
    for name, weight in model.named_parameters():
        if weight.grad is None or not ("lm_head" in name or "_model." in name) or "vis" in name:
            assert after[name].equal(weight), name
        elif "projector" not in name and "connector" not in name:
            ours.append((weight - after[name]).detach().flatten())
            theirs.append(weight.grad.flatten())
    assert truth.relative_error(torch.cat(ours), torch.cat(theirs)) < 2e-4


@pytest.mark.parametrize(
    ("model_type", "layout", "has_lora"),
    [
        ("idefics3", "one worker", False),
        ("smolvlm", "reusing", True),
        ("gemma3", "split", True),
        ("gemma3", "reusing", False),
        ("qwen3_vl", "split", False),
        ("qwen3_vl", "reusing", True),
        ("qwen3_5", "split", True),
        ("qwen3_5_moe", "one worker", False),
    ],
)
def test_grpo_matches_transformers(project, workers, model_type, layout, has_lora):
    seeing = see(project, model_type)
    project.set_rows([{"prompt": vision.with_urls(prompt)} for prompt in PROMPTS])
    placement = [f"placement.{call}={value}" for call, value in LAYOUTS[layout].items()]
    settings = [PLAIN_STEP, "loss.kl=0.1", "data.shuffle=false", *["lora.rank=2"] * has_lora]
    sampling = "sampling={max_new_tokens: 20, ignore_eos: true}"
    run = project.train(*settings, sampling, *placement, on=workers)
    assert run.metrics[0]["logprob_gap"] == 0
    assert run.metrics[0]["kl"] == 0
    if layout == "reusing":
        assert 0 < run.metrics[0]["reused_tokens"] < run.metrics[0]["trained_tokens"]
    # The model samples the image token too, and it is then an ordinary one.
    assert any(tiny.KNOWN_IDS in ids for ids in run.column("completion_ids"))

    model, after = open_start(seeing, run, has_lora)
    losses = []
    for sample in run.samples:
        inputs = seeing.encode(PROMPTS[sample["row"]])
        assert sample["prompt_ids"] == inputs["input_ids"][0].tolist()
        log_probs = seeing.log_probs(inputs, sample["completion_ids"], model)
        torch.testing.assert_close(torch.tensor(sample["logprobs"]), log_probs, rtol=0, atol=1e-4)
        losses.append(-sample["advantage"] * log_probs)
    assert_descended(model, torch.cat(losses).mean(), after)


@pytest.mark.parametrize(("model_type", "has_lora"), [("gemma3", False), ("qwen3_5", True)])
def test_sft_sees_an_image_that_follows_a_trained_turn(project, workers, model_type, has_lora):
    seeing = see(project, model_type)
    chats = [
        [*prompt, say("assistant", "a cat"), say("user", draw(9), "and"), say("assistant", "a dog")]
        for prompt in PROMPTS
    ]
    project.set_rows([{"messages": vision.with_urls(chat)} for chat in chats])
    settings = ["algorithm=sft", "placement.train={workers: [0, 1], tp: 2}", PLAIN_STEP]
    run = project.train(*settings, *["lora.rank=2"] * has_lora, on=workers)
    model, after = open_start(seeing, run, has_lora)
    scores = [
        seeing.log_probs(seeing.encode(chat[:turn]), ids, model, as_sampled=False)
        for chat in chats
        for turn, text in ((1, "a cat"), (3, "a dog"))
        if (ids := [*tiny.encode(text), tiny.EOS])
    ]
    loss = -torch.cat(scores).mean()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_descended(model, loss, after)


@pytest.mark.parametrize(("model_type", "has_lora"), [("idefics3", True), ("qwen3_5", False)])
def test_dpo_matches_transformers(project, workers, model_type, has_lora):
    seeing = see(project, model_type)
    answers = {"chosen": "a cat", "rejected": "a dog or two"}
    project.set_rows([{"prompt": vision.with_urls(prompt), **answers} for prompt in PROMPTS])
    settings = ["algorithm=dpo", PLAIN_STEP, "loss.beta=0.5", f"placement.train={ONE_WORKER}"]
    run = project.train(*settings, *["lora.rank=2"] * has_lora, on=workers)
    model, after = open_start(seeing, run, has_lora)
    references = {entry["row"]: entry["logprobs"] for entry in run.read("reference.jsonl")}
    losses = []
    for row, prompt in enumerate(PROMPTS):
        chosen, rejected = (
            seeing.log_probs(
                seeing.encode(prompt), [*tiny.encode(text), tiny.EOS], model, as_sampled=False
            ).sum()
            for text in answers.values()
        )
        assert references[row] == pytest.approx([chosen.item(), rejected.item()], rel=1e-5)
        margin = chosen - rejected
        losses.append(-torch.nn.functional.logsigmoid(0.5 * (margin - margin.detach())))
    assert_descended(model, torch.stack(losses).mean(), after)


def test_dpos_reference_must_have_the_models_tower(project):
    seeing = see(project, "idefics3")
    project.set_rows([{"prompt": vision.with_urls(PROMPTS[0]), "chosen": "a", "rejected": "b"}])
    settings = ["algorithm=dpo", PLAIN_STEP, f"reference={project.path / 'reference'}"]
    shutil.copytree(project.path / "model", project.path / "reference")
    seeing.model.get_output_embeddings().weight.data *= 2
    seeing.model.save_pretrained(project.path / "reference")
    assert project.train(*settings).metrics[0]["margin"] != 0
    next(seeing.model.model.connector.parameters()).data *= 2
    seeing.model.save_pretrained(project.path / "reference")
    assert "does not have the model's vision tower" in project.refusal(*settings)


@pytest.mark.parametrize("window", [0, 20])
def test_an_image_attends_to_itself_in_both_directions(window):
    kernels = core.open_kernels(torch.device("cpu"), "auto")
    check_bidirectional_attention(kernels, "cpu", FLOAT32, window)


REWARD = """
import PIL.Image

def score(prompts, image, completions, **_):
    part = prompts[0][0]["content"][0]
    assert part["type"] == "image" and part["image"].tobytes() == image[0].tobytes()
    assert isinstance(image[0], PIL.Image.Image) and len(image) == len(completions)
    return [each.getpixel((0, 0))[0] + index for index, each in enumerate(image)]
"""


def test_a_run_on_image_files(project, workers, monkeypatch):
    see(project, "idefics3")
    for index in range(4):
        draw(index).save(project.path / f"{index}.png")
    question = [{"role": "user", "content": "what is it"}]
    project.set_rows([{"prompt": question, "image": f"{index}.png"} for index in range(4)])
    project.set_reward(REWARD)
    towers, load_tower = [], vision_tower.VisionTower.load

    def load_and_keep(tower, *arguments):
        load_tower(tower, *arguments)
        towers.append(tower)

    monkeypatch.setattr(vision_tower.VisionTower, "load", load_and_keep)
    monkeypatch.setattr(vision_tower, "_KEPT_BYTES", 0)
    placement = [f"placement.{call}={ONE_WORKER}" for call in ("generate", "train", "reference")]
    settings = ["loss.kl=0.1", "images.processor={do_image_splitting: false}", *placement]
    settings += ["lora.rank=2"]
    run = project.train(*settings, "steps=2", on=workers)
    assert towers[0].runs == 2 * 4  # once for a group's sampler, reference and trainer together

    for sample in run.samples:
        assert sample["reward"] == draw(sample["row"]).getpixel((0, 0))[0] + sample["sample"]
        digest = hashlib.sha256((project.path / f"{sample['row']}.png").read_bytes()).hexdigest()
        assert sample["images"] == [digest[:16]]
        assert "<global-img><image>\u00d74<fake" in sample["prompt"]
    assert json.loads((run.path / "plan.json").read_text())["vision_tower_gib"] > 0
    processor = transformers.AutoProcessor.from_pretrained(run.path / "model")
    assert (processor.image_seq_len, processor.image_processor.do_image_splitting) == (4, False)
    text = processor.apply_chat_template(
        [say("user", draw(0), "what is it")], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[draw(0)], add_special_tokens=False, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == run.samples[0]["prompt_ids"]
    assert load(run.path / "model")(**inputs).logits.isfinite().all()
    base, adapter = Pretrained(str(project.path / "model")), ModelFiles(str(run.path / "adapter"))
    assert find_processor_options(base, adapter) == {"do_image_splitting": False}

    draw(7).save(project.path / "2.png")
    with pytest.raises(rollmesh.InputError, match=r"rows of `data\.train` have changed"):
        project.train(*settings, "steps=3", f"output={run.path}", on=workers)


def test_a_policy_samples_scores_and_trains_on_images(tmp_path):
    seeing = vision.Seeing("qwen3_vl", tmp_path)
    settings = {"device": "cpu", "dtype": "float32", "sampling": {"max_new_tokens": 6}}
    with rollmesh.Policy(tmp_path, max_prompt_tokens=100, **settings) as policy:
        samples = [group[0] for group in policy.sample(PROMPTS[:2])]
        given = [policy.encode(prompt, "a cat") for prompt in PROMPTS[:2]]
        for listed, as_sampled in ((samples, True), (given, False)):
            for prompt, sample, scores in zip(PROMPTS, listed, policy.score(listed), strict=False):
                inputs, ids = seeing.encode(prompt), sample.completion_ids
                expected = seeing.log_probs(inputs, ids, as_sampled=as_sampled)
                torch.testing.assert_close(scores, expected, rtol=0, atol=1e-4)
        for sample in samples:
            sample.advantage = 1
        assert policy.train(samples)["logprob_gap"] == 0
        with pytest.raises(rollmesh.InputError, match="the same prompt"):
            policy.train(given, "dpo")
