"""Describes a GRPO job by its sizes, says what a step of it needs, and writes its files."""

import json
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import transformers

import random_text
import workload
from random_model import write_random_model
from step_rollmesh import write_recipe

_HEAD_SIZE = 64
_TOP_K = 4  # the experts that a token chooses
_TOWER_HIDDEN, _TOWER_LAYERS, _PATCH, _MERGED_PATCHES = 128, 2, 16, 4
_TOWER_INTERMEDIATE = 4 * _TOWER_HIDDEN
_PATCH_VALUES = 2 * 3 * _PATCH**2  # a patch has two frames of three colours
_IMAGE_ID = 200  # `random_text` puts it into no prompt
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    f"{{{{ part.text if part.type == 'text' else '{random_text.to_text([_IMAGE_ID])}' }}}}"
    "{% endfor %}{% endif %}<0>{% endfor %}"
)
_TRAINING_COPIES = 4  # of a weight: itself, its gradient and AdamW's two moments


class Job(NamedTuple):
    layers: int = 2
    hidden: int = 256
    intermediate: int = 512  # with experts, that of a token's experts together
    heads: int = 4
    kv_heads: int = 2
    vocabulary: int = 1024
    experts: int = 0

    rows: int = 4
    prompt: int = 100
    answer: int = 64
    turns: int = 0  # above 0, an agent asks for so many answers, and its replies are as long
    images: int = 0  # in a row
    image_size: tuple[int, int] = (256, 256)

    @property
    def multiply_adds(self) -> float:
        """Those of a step: one forward and one backward pass, and the frozen vision tower."""
        shared, own = self._shared_tokens, self._own_tokens
        pairs = shared**2 / 2 + workload.SAMPLES * own * (shared + own / 2)
        attention = self.rows * pairs * 2 * self.heads * _HEAD_SIZE
        body = self.layers * (self._tokens * self._count_layer_weights(_TOP_K) + attention)
        head = self._sampled_tokens * self.hidden * self.vocabulary
        return 3 * (body + head) + self.rows * self.images * self._tower_multiply_adds

    @property
    def gib(self) -> float:
        """The float32 values of a step: the weights with their training state, each token's KV
        cache and activations, each sampled token's logits, and the tower's pass over one image."""
        weights = self.layers * self._count_layer_weights(self.experts)
        weights += 2 * self.hidden * self.vocabulary
        attention = (2 * self.heads + 4 * self.kv_heads) * _HEAD_SIZE
        per_token = self.layers * (2 * self.hidden + attention + 2 * self.intermediate)
        logits = self._sampled_tokens * self.vocabulary
        per_patch = _PATCH_VALUES + 6 * _TOWER_HIDDEN + 2 * _TOWER_INTERMEDIATE
        tower = self._patches * per_patch if self.images else 0
        return 4 * (_TRAINING_COPIES * weights + self._tokens * per_token + logits + tower) / 2**30

    def write(self, folder: Path, steps: int) -> tuple[Path, list[str]]:
        """Writes the model, the data and the recipe. Returns the recipe and its overrides.

        No row comes twice, since a run keeps the features of the images that it has seen.
        """
        self._write_model(folder / "model")
        texts = map(
            random_text.to_text, random_text.sample_prompts([self.prompt] * self.rows * steps)
        )
        prompts = [self._make_prompt(text, folder / f"row{row}") for row, text in enumerate(texts)]
        step = workload.Step(prompts, self.answer, model=str(folder / "model"))
        overrides = [f"batch.rows={self.rows}", "checkpoint.every=0"]
        if self.turns:
            # The template ends each of a turn's two messages with a token.
            (reply,) = map(random_text.to_text, random_text.sample_prompts([self.answer - 2]))
            agent = {
                "function": f"{Path(__file__).with_name('chat_agent.py')}:chat",
                "args": {"turns": self.turns, "reply": reply},
            }
            overrides.append(f"agent={json.dumps(agent)}")
        return write_recipe(folder, steps, step), overrides

    @property
    def _patches(self) -> int:
        return math.prod(self.image_size) // _PATCH**2

    @property
    def _shared_tokens(self) -> int:
        return self.prompt + self.images * self._patches // _MERGED_PATCHES

    @property
    def _own_tokens(self) -> int:
        """Those of one sample after its row's prompt."""
        return self.answer * max(1, 2 * self.turns - 1)

    @property
    def _tokens(self) -> int:
        return self.rows * (self._shared_tokens + workload.SAMPLES * self._own_tokens)

    @property
    def _sampled_tokens(self) -> int:
        return self.rows * workload.SAMPLES * self.answer * max(1, self.turns)

    @property
    def _tower_multiply_adds(self) -> int:
        layer = 4 * _TOWER_HIDDEN + 2 * _TOWER_INTERMEDIATE + 2 * self._patches
        merger = _MERGED_PATCHES * _TOWER_HIDDEN + self.hidden
        return self._patches * _TOWER_HIDDEN * (_PATCH_VALUES + _TOWER_LAYERS * layer + merger)

    def _count_layer_weights(self, experts: int) -> int:
        """Counts this many of the layer's experts, if it has any."""
        width = self.intermediate * experts // _TOP_K if self.experts else self.intermediate
        attention = 2 * (self.heads + self.kv_heads) * _HEAD_SIZE
        return self.hidden * (attention + self.experts + 3 * width)

    def _make_config(self) -> transformers.PretrainedConfig:
        sizes = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": _HEAD_SIZE,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 4096,
        }
        if self.experts:
            return transformers.Qwen3MoeConfig(
                **sizes,
                num_experts=self.experts,
                num_experts_per_tok=_TOP_K,
                moe_intermediate_size=self.intermediate // _TOP_K,
            )
        if not self.images:
            return transformers.LlamaConfig(**sizes)
        tower = {
            "depth": _TOWER_LAYERS,
            "hidden_size": _TOWER_HIDDEN,
            "intermediate_size": _TOWER_INTERMEDIATE,
            "num_heads": _TOWER_HIDDEN // _HEAD_SIZE,
            "patch_size": _PATCH,
            "out_hidden_size": self.hidden,
            "deepstack_visual_indexes": [],
        }
        rope = {"rope_theta": 1e4, "mrope_section": [12, 10, 10]}
        return transformers.Qwen3VLConfig(
            text_config=sizes | {"rope_parameters": rope},
            vision_config=tower,
            image_token_id=_IMAGE_ID,
        )

    def _write_model(self, folder: Path) -> None:
        write_random_model(self._make_config(), folder)
        if self.images:
            image_token = random_text.to_text([_IMAGE_ID])
            random_text.save_tokenizer(folder, self.vocabulary, image_token=image_token)
            transformers.Qwen2VLImageProcessorPil(patch_size=_PATCH).save_pretrained(folder)
        if self.images or self.turns:
            (folder / "chat_template.jinja").write_text(_TEMPLATE)

    def _make_prompt(self, text: str, stem: Path) -> Any:
        if not self.images:
            return [{"role": "user", "content": text}] if self.turns else text
        rng, parts = random.Random(stem.name), []
        for number in range(self.images):
            pixels = rng.randbytes(3 * math.prod(self.image_size))
            PIL.Image.frombytes("RGB", self.image_size, pixels).save(path := f"{stem}-{number}.jpg")
            parts.append({"type": "image", "path": path})
        return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
