"""A worker's transformers module, whose weights and gradients are views of the engine's buffers."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from rollmesh._engine import core
from rollmesh.errors import InputError, first_line
from rollmesh.transformers_model import paged
from rollmesh.transformers_model.batch import Batch, Segment
from rollmesh.transformers_model.description import ModelDescription, TensorInfo
from rollmesh.transformers_model.lora import Adapter, LoraHooks
from rollmesh.transformers_model.module import Body, build_module, set_tensor
from rollmesh.transformers_model.own_cache import OwnCache
from rollmesh.transformers_model.whole_sequences import run_whole_sequences

Forward = Callable[[core.ModuleInput], torch.Tensor]
Backward = Callable[[torch.Tensor], None]

_LINEAR_ROLES = ("linear", "conv1d")


def open_module(description: str, context: core.ModuleContext) -> core.TransformersModule:
    """The worker's hook. `context` must outlive the result."""
    runner = ModuleRunner(ModelDescription.model_validate_json(description), context)
    return core.TransformersModule(runner.open_forward, runner.record)


class ModuleRunner:
    def __init__(self, description: ModelDescription, context: core.ModuleContext) -> None:
        self._description = description
        dtype = torch.bfloat16 if context.bfloat16 else torch.float32
        try:
            module = build_module(description.source, dtype)
        except Exception as error:  # a model's code raises many kinds
            raise InputError(
                f"a worker cannot build the model ({first_line(error)}). Each worker needs the "
                "controller's version of transformers, and any custom code of the model's."
            ) from None
        self._body = Body(module, description.lm_head)
        self._linears = [
            each.engine_name.removesuffix(".weight")
            for each in description.tensors
            if each.role in _LINEAR_ROLES
        ]
        # The module has reference cycles, so it would keep the engine's buffers until Python next
        # collects garbage.
        self._views: list[torch.Tensor] = []
        weakref.finalize(self, _release, self._views).atexit = False
        # Pairs of a tensor of the module's and the engine's, where the two differ in dtype.
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, buffer in module.named_buffers(remove_duplicate=False):
            set_tensor(module, name, buffer.to(context.device))
        for tensor in description.tensors:
            self._bind(tensor, context)

        self._own_adapter = self._read_adapter(context)
        self._served_adapters: dict[core.ModuleContext, Adapter | None] = {}
        self._hooks = LoraHooks(module, self._linears, description.embedding)
        self._attention = None
        if description.attention:
            self._attention = paged.PagedAttention(
                self._body, context.kernels, description.attention, dtype
            )
            paged.install(self._body, self._attention.attend)
        self._recomputation = _Recomputation(
            [module.get_submodule(each.module) for each in description.layers],
            self._attention,
            self._hooks,
        )

    def open_forward(self, has_cache: bool) -> Forward:
        """Returns the function that runs inference. If it `has_cache`, it continues sequences."""
        info = self._description.own_cache
        own_cache = OwnCache(self._body, info) if info and has_cache else None

        @torch.no_grad()
        def forward(given: core.ModuleInput) -> torch.Tensor:
            batch = self._begin(given)
            outputs = []
            for first, end, adapter in self._split_by_adapter(given, len(batch.ids)):
                self._hooks.use(adapter)
                part = batch.narrow(first, end)
                outputs.append(own_cache.run(part) if own_cache else self._run(part, given))
            if self._attention:
                self._attention.current = None
            return torch.cat(outputs).float()

        return forward

    def record(self, given: core.ModuleInput, recompute: bool) -> tuple[torch.Tensor, Backward]:
        """Runs a training pass. Returns the head's input, and a function that takes its gradient
        and adds to the weights' gradients."""
        batch = self._begin(given)
        self._hooks.use(self._own_adapter)
        self._recomputation.is_on = recompute
        try:
            with torch.enable_grad():
                hidden = self._run(batch, given)
        finally:
            self._recomputation.is_on = False
            self._hooks.dropout_keys = None
            if self._attention:
                self._attention.current = None

        def backward(grad: torch.Tensor) -> None:
            if hidden.requires_grad:
                torch.autograd.backward(hidden, grad.to(hidden.dtype))

        return hidden.detach().float().contiguous(), backward

    def _begin(self, given: core.ModuleInput) -> Batch:
        # The engine may have updated its weights since the last pass.
        for own, held in self._copies:
            own.copy_(held)
        segments = [Segment(*each) for each in given.segments]
        return Batch(given.ids, given.positions, given.slots, segments)

    def _run(self, batch: Batch, given: core.ModuleInput) -> torch.Tensor:
        keys = given.dropout_keys

        def select_keys(rows: torch.Tensor | slice) -> None:
            self._hooks.dropout_keys = None if keys is None else keys[rows]

        if self._attention:
            select_keys(slice(None))
            return self._attention.run(batch, given.cache, given.cache_grads)
        together = self._description.batches_sequences
        return run_whole_sequences(self._body, batch, together=together, announce=select_keys)

    def _bind(self, info: TensorInfo, context: core.ModuleContext) -> None:
        if info.role in ("embedding", "head", "head_bias", *_LINEAR_ROLES):
            found = context.find(*info.engine_name.rsplit(".", 1))
        else:
            found = context.find(info.engine_name, "tensor")
        if found is None:  # a model with a scalar head has no language-model head
            return
        value, grad = found
        if info.role == "conv1d":
            value, grad = value.T, None if grad is None else grad.T
        module = self._body.module
        old = module.get_parameter_or_buffer(info.names[0])
        dtype = torch.float32 if info.keeps_float32 and old.is_floating_point() else old.dtype
        if info.role == "bytes":
            raw = torch.empty_like(value, dtype=torch.uint8)
            self._copies.append((raw, value))
            own = raw.view(dtype).view(info.shape)
        elif value.dtype == dtype:
            own = value.view(info.shape)
        else:
            own = value.new_empty(info.shape, dtype=dtype)
            self._copies.append((own, value.view(info.shape)))
        tensor = self._make_leaf(own, None if grad is None else grad.view(info.shape))
        for name in info.names:
            set_tensor(module, name, tensor if isinstance(old, torch.nn.Parameter) else tensor.data)

    def _make_leaf(self, value: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
        """Returns a parameter with `value`'s memory. Autograd adds its gradient to `grad`."""
        # With `data`, autograd does not object when the engine writes elsewhere in the buffer.
        leaf = torch.nn.Parameter(value.data, requires_grad=grad is not None)
        self._views.append(leaf)
        if grad is not None:
            self._views.append(grad := grad.data)
            leaf.register_post_accumulate_grad_hook(functools.partial(_move_grad, grad))  # type: ignore[no-untyped-call]
        return leaf

    def _read_adapter(self, context: core.ModuleContext) -> Adapter | None:
        def find(module: str, kind: str) -> torch.Tensor:
            found = context.find(module, kind)
            assert found
            return self._make_leaf(*found)

        if context.lora_rank == 0:
            return None
        factors = {
            name: (find(name, "lora_a"), find(name, "lora_b"))
            for name in self._linears
            if context.find(name, "lora_a")
        }
        dropouts = {
            name: core.Dropout(context, name, a.shape[1])
            for name, (a, _) in factors.items()
            if context.lora_dropout
        }
        tokens = None
        if ids := context.embedding_tokens:
            rows = find(self._description.embedding, "token_rows")
            tokens = torch.tensor(ids, device=context.device), rows
        return Adapter(context.lora_scale, factors, tokens, dropouts)

    def _split_by_adapter(
        self, given: core.ModuleInput, rows: int
    ) -> list[tuple[int, int, Adapter | None]]:
        """Returns the first and end rows of each run of rows that have the same adapter.

        A linear layer's rows need not be the batch's, so each run takes a pass of its own.
        """
        runs, done = [], 0
        for first, size, context in given.adapted:
            if context not in self._served_adapters:
                self._served_adapters[context] = self._read_adapter(context)
            runs += [(done, first, self._own_adapter)]
            runs += [(first, done := first + size, self._served_adapters[context])]
        return [run for run in (*runs, (done, rows, self._own_adapter)) if run[0] < run[1]]


class _Recomputation:
    """While it `is_on`, a pass keeps only each layer's inputs for its backward pass."""

    def __init__(
        self, layers: list[Any], attention: paged.PagedAttention | None, hooks: LoraHooks
    ) -> None:
        self.is_on = False
        self._hooks = hooks
        self._attention = attention
        for layer in layers:
            layer.forward = functools.partial(self._run_layer, layer.forward)

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self.is_on:
            return forward(*arguments, **keywords)
        attention = self._attention
        forward_context = attention.current if attention else None
        calls = forward_context.calls if forward_context else 0
        hooks, keys = self._hooks, self._hooks.dropout_keys

        def run(*inputs: Any) -> Any:
            with contextlib.ExitStack() as undo:
                undo.callback(setattr, hooks, "dropout_keys", hooks.dropout_keys)
                hooks.dropout_keys = keys
                if attention and forward_context:
                    undo.callback(setattr, attention, "current", attention.current)
                    attention.current, forward_context.calls = forward_context, calls
                return forward(*inputs, **keywords)

        return torch.utils.checkpoint.checkpoint(
            run, *arguments, use_reentrant=False, preserve_rng_state=False
        )


def _move_grad(total: torch.Tensor, leaf: torch.Tensor) -> None:
    assert leaf.grad is not None
    total.add_(leaf.grad)
    leaf.grad = None


def _release(views: list[torch.Tensor]) -> None:
    for view in views:
        view.data = view.new_empty(0)
