"""From a GGUF and options to a ready engine."""

from contextlib import closing
from dataclasses import replace

import llama_cpp as llama

from scorer.engine import repeatability
from scorer.engine.engine import Engine
from scorer.errors import LoadError, Unscorable
from scorer.llama.backend import LlamaBackend
from scorer.llama.model import LlamaModel
from scorer.options import ScorerInfo, ScorerOptions
from scorer.work import Scored, Trial

_ALL_LAYERS = -1
_TRIAL_BATCH = 64


class LoadedScorer:
    def __init__(self, options: ScorerOptions) -> None:
        self._options = options
        self._warnings: list[str] = []
        self._model = model = self._load_model()
        _refuse_unscorable(model)
        self.backend, multiple = self._open_backend()
        self.engine = Engine(self.backend, options.settings.cache_size, options.threads, multiple)
        base = model.architecture_metadata("rope.freq_base")
        self.info = ScorerInfo(
            parameters=llama.llama_model_n_params(model.handle),
            tensor_bytes=llama.llama_model_size(model.handle),
            rope_freq_base=float(base) if base else None,
            repeatable=multiple is not None,
            warnings=tuple(self._warnings),
        )

    def _load_model(self) -> LlamaModel:
        settings = self._options.settings
        layers = _ALL_LAYERS if settings.gpu_layers is None else settings.gpu_layers
        on_gpu = bool(layers and llama.llama_supports_gpu_offload())
        if settings.gpu_layers and not on_gpu:
            self._warnings.append(
                "scorer.gpu_layers is set, but this build of llama-cpp-python finds no GPU, so "
                "scoring runs on the CPU; docs/deployment.md has the GPU installs"
            )
        try:
            return LlamaModel(
                self._options.files[0], n_gpu_layers=layers, use_extra_bufts=settings.repack
            )
        except LoadError as error:
            cure = "lower scorer.gpu_layers" if on_gpu else "set scorer.repack to false"
            raise LoadError(f"{error}. If memory is short, {cure}") from None

    def _open_backend(self) -> tuple[LlamaBackend, int | None]:
        options, settings = self._options, self._options.settings
        if not settings.fast:
            batch_size = min(repeatability.BATCH_SIZE, settings.batch_size)
            backend = LlamaBackend(self._model, options, batch_size)
            if multiple := repeatability.find_multiple(backend, options.threads):
                return backend, multiple
            backend.close()
            self._warnings.append(
                "with this model and hardware, scores move slightly with the shape of a batch, "
                "so the fast settings are used; cache_prompt: false still gives repeatable scores"
            )
        return LlamaBackend(self._model, options, settings.batch_size), None

    def try_out(self, trial: Trial) -> list[Scored]:
        settings = self._options.settings.model_copy(update=trial.changes | {"initial_context": 1})
        options = replace(self._options, settings=settings)
        with closing(LlamaBackend(self._model, options, _TRIAL_BATCH)) as backend:
            return Engine(backend, 0, options.threads, None).run(trial.work)


def _refuse_unscorable(model: LlamaModel) -> None:
    pooled = model.architecture_metadata("pooling_type") not in (None, "0")
    if llama.llama_model_is_diffusion(model.handle):
        kind = "a diffusion"
    elif llama.llama_model_has_encoder(model.handle):
        kind = "an encoder"
    elif pooled or model.architecture_metadata("attention.causal") == "false":
        kind = "an embedding"
    else:
        return
    raise Unscorable(f"this is {kind} model, and scoring needs one that predicts the next token")
