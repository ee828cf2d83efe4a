"""From a GGUF and options to a ready engine."""

from contextlib import closing
from dataclasses import replace

import llama_cpp as llama

from scorer import repeatability
from scorer.engine import Engine
from scorer.errors import LoadError, Unsupported
from scorer.llama.context import Context
from scorer.llama.model import Model
from scorer.messages import Scored, ScorerInfo, ScorerOptions, Trial

_ALL_LAYERS = -1
_TRIAL_BATCH = 64


class Scorer:
    def __init__(self, options: ScorerOptions) -> None:
        self._options = options
        self._warnings: list[str] = []
        self._model = model = self._load_model()
        _refuse_unscorable(model)
        context, multiple = self._open_context()
        self.engine = Engine(context, options.cache_size, options.threads, multiple)
        base = model.architecture_metadata("rope.freq_base")
        self.info = ScorerInfo(
            parameters=llama.llama_model_n_params(model.handle),
            tensor_bytes=llama.llama_model_size(model.handle),
            rope_freq_base=float(base) if base else None,
            repeatable=multiple is not None,
            warnings=tuple(self._warnings),
        )

    def _load_model(self) -> Model:
        options = self._options
        layers = _ALL_LAYERS if options.gpu_layers is None else options.gpu_layers
        on_gpu = bool(layers and llama.llama_supports_gpu_offload())
        if options.gpu_layers and not on_gpu:
            self._warnings.append(
                "scorer.gpu_layers is set, but this build of llama-cpp-python finds no GPU, so "
                "scoring runs on the CPU; docs/deployment.md has the GPU installs"
            )
        try:
            return Model(options.file, n_gpu_layers=layers, use_extra_bufts=options.repack)
        except LoadError as error:
            cure = "lower scorer.gpu_layers" if on_gpu else "set scorer.repack to false"
            raise LoadError(f"{error}. If memory is short, {cure}") from None

    def _open_context(self) -> tuple[Context, int | None]:
        options = self._options
        if not options.fast:
            context = Context(
                self._model, options, min(repeatability.BATCH_SIZE, options.batch_size)
            )
            if multiple := repeatability.find_multiple(context, options.threads):
                return context, multiple
            context.close()
            self._warnings.append(
                "with this model and hardware, scores move slightly with the shape of a batch, "
                "so the fast settings are used; cache_prompt: false still gives repeatable scores"
            )
        return Context(self._model, options, options.batch_size), None

    def try_out(self, trial: Trial) -> list[Scored]:
        options = replace(self._options, rope=trial.rope, initial_context=1)
        with closing(Context(self._model, options, _TRIAL_BATCH)) as context:
            return Engine(context, 0, options.threads, None).run(trial.work)


def _refuse_unscorable(model: Model) -> None:
    pooled = model.architecture_metadata("pooling_type") not in (None, "0")
    if llama.llama_model_is_diffusion(model.handle):
        kind = "a diffusion"
    elif llama.llama_model_has_encoder(model.handle):
        kind = "an encoder"
    elif pooled or model.architecture_metadata("attention.causal") == "false":
        kind = "an embedding"
    else:
        return
    raise Unsupported(f"this is {kind} model, and scoring needs one that predicts the next token")
