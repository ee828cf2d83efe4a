"""From a GGUF and options to a ready engine."""

import llama_cpp as llama

from scorer import repeatability
from scorer.engine import Engine
from scorer.errors import LoadError, Unsupported
from scorer.llama.context import Context
from scorer.llama.model import Model
from scorer.messages import ScorerInfo, ScorerOptions

_ALL_LAYERS = -1


def load_engine(options: ScorerOptions) -> tuple[Engine, ScorerInfo]:
    warnings = []
    layers = _ALL_LAYERS if options.gpu_layers is None else options.gpu_layers
    on_gpu = bool(layers and llama.llama_supports_gpu_offload())
    if options.gpu_layers and not on_gpu:
        warnings.append(
            "scorer.gpu_layers is set, but this build of llama-cpp-python finds no GPU, so "
            "scoring runs on the CPU; docs/deployment.md has the GPU installs"
        )
    try:
        model = Model(options.file, n_gpu_layers=layers, use_extra_bufts=options.repack)
    except LoadError as error:
        cure = "lower scorer.gpu_layers" if on_gpu else "set scorer.repack to false"
        raise LoadError(f"{error}. If memory is short, {cure}") from None
    _refuse_unscorable(model)

    context, multiple = None, None
    if not options.fast:
        batch_size = min(repeatability.BATCH_SIZE, options.batch_size)
        context = Context(model, options, batch_size)
        multiple = repeatability.find_multiple(context, options.threads)
        if multiple is None:
            context.close()
            context = None
            warnings.append(
                "with this model and hardware, scores move slightly with the shape of a batch, "
                "so the fast settings are used; cache_prompt: false still gives repeatable scores"
            )
    context = context or Context(model, options, options.batch_size)
    info = ScorerInfo(
        parameters=llama.llama_model_n_params(model.handle),
        tensor_bytes=llama.llama_model_size(model.handle),
        repeatable=multiple is not None,
        warnings=tuple(warnings),
    )
    return Engine(context, options.cache_size, options.threads, multiple), info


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
