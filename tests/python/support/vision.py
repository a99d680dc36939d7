"""Tiny vision models with their processors, and what transformers computes with them."""

import base64
import copy
import io
import json
import random

import PIL.Image
import torch
import transformers

import tiny

_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IDEFICS = {
    "tokens": [
        "<image>",
        "<fake_token_around_image>",
        "<end_of_utterance>",
        "<global-img>",
        *_ROWS,
    ],
    "place": "<image>",
    "processor": ("Idefics3Processor", {"image_seq_len": 4}),
    "pixels": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
}
_QWEN = {
    "tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "place": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": ("Qwen3VLProcessor", {}),
    "image_processor": "Qwen2VLImageProcessorPil",
    "pixels": {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}},
}
# The first of a model's `tokens` is its image token, and its template writes `place` for an image.
MODELS = {
    "idefics3": _IDEFICS | {"image_processor": "Idefics3ImageProcessorPil"},
    "smolvlm": _IDEFICS | {"image_processor": "SmolVLMImageProcessorPil"},
    "gemma3": {
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "place": "\n<start_of_image>",
        "processor": ("Gemma3Processor", {"image_seq_length": 16}),
        "image_processor": "Gemma3ImageProcessorPil",
        "pixels": {"size": {"height": 16, "width": 16}},
        "config": {"mm_tokens_per_image": 16},  # An image is longer than the sliding window.
    },
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
}
# Like the templates of some real models, this one shows nothing of a content that is a string.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}{{ PLACE }}"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def draw(seed, size=(24, 16), mode="RGB"):
    count = size[0] * size[1] * len(PIL.Image.new(mode, (1, 1)).getbands())
    return PIL.Image.frombytes(mode, size, random.Random(seed).randbytes(count))


def to_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def to_url(image):
    return f"data:image/png;base64,{base64.b64encode(to_bytes(image)).decode()}"


def say(role, *parts):
    """Returns a message whose parts are texts and PIL images."""
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": role, "content": content}


def with_urls(value):
    """Returns a chat or a row with OpenAI's parts in place of those that hold PIL images."""
    if isinstance(value, dict) and value.get("type") == "image":
        return {"type": "image_url", "image_url": {"url": to_url(value["image"])}}
    if isinstance(value, dict):
        return {key: with_urls(each) for key, each in value.items()}
    return list(map(with_urls, value)) if isinstance(value, list) else value


class Seeing:
    """A tiny vision model, which is saved in `folder`."""

    def __init__(self, model_type, folder):
        own = MODELS[model_type]
        self.folder = folder
        self.tokenizer = tokenizer = tiny.make_tokenizer(
            template=_TEMPLATE.replace("PLACE", json.dumps(own["place"]))
        )
        tokenizer.add_tokens(own["tokens"], special_tokens=True)
        if model_type == "gemma3":
            tokenizer.add_tokens(["\n\n", "\n\n\n"])  # The lines around an image merge with others.
            names = dict(zip(("image_token", "boi_token", "eoi_token"), own["tokens"], strict=True))
            tokenizer.save_pretrained(folder)
            self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **names)
        self.known_ids = len(tokenizer)
        sizes = {"vocab_size": self.known_ids + 1, "max_position_embeddings": 256}
        settings = copy.deepcopy(tiny.MULTIMODAL[model_type]) | own.get("config", {})
        settings["text_config"] |= sizes
        if settings["vision_config"].get("deepstack_visual_indexes"):
            settings["vision_config"]["deepstack_visual_indexes"] = [0, 1]  # one for each stage
        self.model = tiny.make_multimodal(model_type, **settings)
        self.model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        image_processor = getattr(transformers, own["image_processor"])(**own["pixels"])
        image_processor.save_pretrained(folder)
        name, options = own["processor"]
        (folder / "processor_config.json").write_text(json.dumps(options))
        # Without torchvision, there is no video processor to pass.
        unchecked = {"check_argument_for_proper_class": lambda *_: None}
        self.processor = type(name, (getattr(transformers, name),), unchecked)(
            image_processor, copy.deepcopy(tokenizer), **options
        )

    def encode(self, messages, *, reply=True):
        """Returns the processor's inputs for a chat."""
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=reply
        )
        images = [p["image"] for each in messages for p in each["content"] if p["type"] == "image"]
        return self.processor(
            text=[text], images=[images] if images else None, add_special_tokens=False,
            return_tensors="pt",
        )  # fmt: skip

    def logits(self, inputs, completion=(), model=None):
        """Returns transformers' logits for a prompt's `inputs` followed by the ids `completion`.

        transformers fails on a completion that holds the image token. So for this pass, the images
        are moved to the one id that has no token.
        """
        model, inputs = model or self.model, dict(inputs)
        ids = inputs["input_ids"].masked_fill(inputs["input_ids"] == tiny.KNOWN_IDS, self.known_ids)
        inputs["input_ids"] = torch.cat([ids, torch.tensor([completion], dtype=torch.long)], 1)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion)))
        model.config.image_token_id = self.known_ids
        for module in model.modules():
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None
        return model(**inputs, use_cache=False).logits[0]

    def log_probs(self, inputs, completion, model=None, *, as_sampled=True):
        logits = self.logits(inputs, completion, model)[-len(completion) - 1 : -1]
        logits = logits[:, : self.known_ids] if as_sampled else logits
        return logits.log_softmax(-1).gather(1, torch.tensor(completion)[:, None])[:, 0]
