"""Builds a model's transformers module without weights, and runs it up to its head."""

import contextlib
import inspect
import itertools
import json
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from rollmesh.transformers_model.configs import forget_kernels, quietly
from rollmesh.transformers_model.description import ModelSource

# These keys are overridden in every config that has them.
_SETTINGS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    # RWKV would divide its weights in place, to keep float16 from overflowing.
    "rescale_every": 0,
}


def build_config(source: ModelSource, **settings: Any) -> Any:
    """Each of `settings` replaces the value of that key, in sections of the config too."""

    def edit(section: dict[str, Any]) -> dict[str, Any]:
        return {key: (_SETTINGS | settings).get(key, value) for key, value in section.items()}

    values = json.loads(source.config, object_hook=edit) | {"return_dict": True}
    forget_kernels(values)
    custom = _find_custom_class(source, values, "AutoConfig")
    return (custom or transformers.CONFIG_MAPPING[values["model_type"]]).from_dict(values)


def build_module(source: ModelSource, dtype: torch.dtype, **settings: Any) -> Any:
    """Returns the causal language model in evaluation mode, which has no dropout.

    Its parameters are on the meta device. Its buffers are on the CPU, with their initial values.
    """
    with quietly(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        config = build_config(source, **settings)
        options: dict[str, Any] = {"dtype": dtype}
        if source.eager_attention:
            options["attn_implementation"] = "eager"
        if custom := _find_custom_class(source, json.loads(source.config), "AutoModelForCausalLM"):
            # Custom code often computes its buffers only in its constructors.
            with _parameters_on_meta():
                module = custom._from_config(config, **options)
            _record_gradients_of_experts(module)
            return module.eval()
        with torch.device("meta"):
            module = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, **options
            )
        for parameter in module.parameters():
            parameter._is_hf_initialized = True
        for name, buffer in module.named_buffers(remove_duplicate=False):
            set_tensor(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
        module.initialize_weights()
    return module.eval()


def set_tensor(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Replaces the parameter or the buffer that has this full name."""
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def _find_custom_class(source: ModelSource, config: dict[str, Any], auto_class: str) -> Any:
    reference = (config.get("auto_map") or {}).get(auto_class)
    if not source.code or not reference:
        return None
    is_elsewhere = "--" in reference  # the class is in another repository
    return get_class_from_dynamic_module(
        reference, source.code.name, revision=None if is_elsewhere else source.code.commit
    )


def _record_gradients_of_experts(module: torch.nn.Module) -> None:
    """In evaluation mode, code like DeepSeek's runs its experts in `moe_infer`, under `no_grad`.

    Training mode is no way out: DeepSeek-V3's code refuses it, and V2's adds a balancing loss.
    """
    for each in module.modules():
        if method := getattr(type(each), "moe_infer", None):
            vars(each)["moe_infer"] = types.MethodType(inspect.unwrap(method), each)


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def move(_: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(move):
        yield


class Body:
    """A causal language model whose head is skipped, since the engine computes the head.

    It calls the whole model, and not its base model, so that it also covers whatever lies between
    the two.
    """

    def __init__(self, module: Any, head: str) -> None:
        self.module = module
        self._parameters = inspect.signature(module.forward).parameters
        self._head_inputs: list[torch.Tensor] = []
        self._logits: torch.Tensor | None = None
        module.get_submodule(head).forward = self._skip_head

    def takes(self, argument: str) -> bool:
        return argument in self._parameters

    def run(self, ids: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, Any]:
        """Takes ids of shape [sequences, tokens]. Returns the head's input, and the model's output.

        The logits in that output are meaningless.
        """
        kinds = {each.kind for each in self._parameters.values()}
        if self.takes("use_cache") or inspect.Parameter.VAR_KEYWORD in kinds:
            arguments.setdefault("use_cache", False)
        try:
            output = self.module(input_ids=ids, **arguments)
            if [each.shape[:-1] for each in self._head_inputs] != [ids.shape]:
                raise ValueError("its head is not applied once to each token")
            return self._head_inputs[0], output
        finally:
            self._head_inputs.clear()

    def finish_logits(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Returns the logits that the model would return if its head computed `logits`."""
        self._logits = logits
        try:
            finished: torch.Tensor = self.run(ids)[1].logits
            return finished
        finally:
            self._logits = None

    def list_configs(self) -> list[Any]:
        modules = itertools.chain([self.module], self.module.modules())
        found = (getattr(each, "config", None) for each in modules)
        return list(
            {id(each): each for each in found if hasattr(each, "_attn_implementation")}.values()
        )

    def _skip_head(self, hidden: torch.Tensor) -> torch.Tensor:
        self._head_inputs.append(hidden)
        return hidden.detach()[..., :1].clone() if self._logits is None else self._logits.clone()
