"""A language model on the engine: whole, or as prefill and decode."""

from collections.abc import Sequence

import fastapi

from rollmesh._engine import core
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.models.adapters import LoraAdapter
from rollmesh.models.model_files import locate
from rollmesh.models.pretrained import Pretrained
from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.http import BodyReader
from rollmesh.serving.openai.request_builder import RequestBuilder
from rollmesh.serving.openai.routes import add_text_routes
from rollmesh.serving.options import ServerOptions

_HANDOVERS = {
    "model": core.Handover.none,
    "prefill": core.Handover.exports,
    "decode": core.Handover.imports,
}
_BATCH = {"cpu": 64, "cuda": 256}
# Of the free memory. A host's is other programs' too.
_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.85}


class LanguageModelDeployment:
    preload: Sequence[str] = ()

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._pretrained = pretrained = Pretrained(options.settings.model)
        if pretrained.model.scalar_head:
            raise InputError(
                f"model {pretrained.name} is a reward model, and writes no text. Give a language "
                "model."
            )
        given = options.read_stages().keys()
        if "model" in given and given & {"prefill", "decode"}:
            raise InputError(
                "--stages names `model` and its parts. Give either model, or prefill and decode."
            )
        if unknown := given - _HANDOVERS.keys():
            raise InputError(
                f"--stages names `{min(unknown)}`. A language model has `model`, or `prefill` and "
                "`decode`."
            )
        self.plans = options.plan_stages(["model"] if given <= {"model"} else ["prefill", "decode"])
        positions = pretrained.model.max_positions
        self._context = options.max_context or positions
        if self._context > positions:
            raise InputError(
                f"--max-context is {self._context}, but the model has {positions} positions. Lower "
                "it."
            )
        self._tokenizer = Tokenizer(pretrained)
        self._tokenizer_text = self._tokenizer.to_json()
        sources = options.read_adapters()
        self._adapters = [LoraAdapter(locate(source), pretrained) for source in sources.values()]
        self.names = [options.name, *sources]
        # An adapter may have been trained with its own chat template and end tokens.
        self._tokenizers = [self._tokenizer] + [
            self._tokenizer if each.pretrained is pretrained else Tokenizer(each.pretrained)
            for each in self._adapters
        ]
        self._call_options: list[core.CallOptions] = []
        self._bfloat16 = False

    def fit(self, devices: core.Devices) -> list[core.StageRules]:
        dtype = self._options.settings.dtype
        self._bfloat16 = devices.bfloat16_is_faster if dtype == "auto" else dtype == "bfloat16"
        rules = []
        for plan in self.plans:
            batch = plan.batch or _BATCH[devices.type]
            replica = core.Replica(
                model=self._pretrained.model,
                adapters=[adapter.model for adapter in self._adapters],
                shape=core.MeshShape(pp=plan.pp, tp=plan.tp),
                bfloat16=self._bfloat16,
                context=self._context,
                batch=batch,
                cache_share=_CACHE_SHARE[devices.type],
                cache_tokens=self._options.cache_tokens,
            )
            self._call_options.append(
                core.fit_replica(
                    replica, devices.free_bytes, devices.efficient_tokens, devices.is_fused
                )
            )
            # None ahead, since it works on all that it has.
            rules.append(core.StageRules(plan.name, batch, 0, plan.least, plan.most, resumes=True))
        return rules

    def describe(self) -> str:
        dtype = "bfloat16" if self._bfloat16 else "float32"
        cache = self._call_options[-1].cache_tokens
        return f"{self._options.name} in {dtype}, with {cache:,} tokens of KV cache,"

    def load(self, pool: core.Pool, stage: int, mesh: list[int]) -> core.Program:
        shape = core.MeshShape(pp=self.plans[stage].pp, tp=self.plans[stage].tp)
        placement = core.Placement(core.DeviceMesh(mesh, shape), self._call_options[stage])

        def host(
            name: str, source: Pretrained | LoraAdapter, base: core.HostedModel | None
        ) -> core.HostedModel:
            model = core.HostedModel(
                pool, name, source.model, placement, self._bfloat16, False, base
            )
            with source.open_weights() as weights:
                model.load(weights, 0)
            return model

        base = host("model", self._pretrained, None)
        adapters = [
            host(f"adapter {index}", each, base) for index, each in enumerate(self._adapters)
        ]
        language = core.Language(
            _HANDOVERS[self.plans[stage].name], self._tokenizer.unknown_ids, self._tokenizer_text
        )
        return core.make_language_program(base, adapters, language)

    def add_routes(
        self, app: fastapi.FastAPI, engine_client: EngineClient, bodies: BodyReader
    ) -> None:
        prompts = {
            name: RequestBuilder(tokenizer, self._context, self.names)
            for name, tokenizer in zip(self.names, self._tokenizers, strict=True)
        }
        add_text_routes(app, engine_client, bodies, prompts)
