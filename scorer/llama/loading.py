"""From a GGUF and options to a ready engine."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import llama_cpp as llama

from scorer.engine.engine import Engine
from scorer.engine.shapes import LARGE_BATCH, Shape, Shapes
from scorer.errors import LoadError, NewerModel, NoLayerFits, Unscorable
from scorer.identity import OpenFile
from scorer.llama import devices, placement, sizing, verdicts
from scorer.llama.decoder import LlamaDecoder
from scorer.llama.header import GgufHeader
from scorer.llama.image_engine import ImageEngine
from scorer.llama.model import LlamaModel
from scorer.llama.placement import Layout
from scorer.options import Hardware, ScorerInfo, ScorerOptions
from scorer.work import Scored, Trial

_NOT_REPACKED = (
    "this build of llama-cpp-python crashed on repacked weights, as when GCC 12 compiles it for a "
    "Xeon with AMX, so they are not repacked, which is slower; docs/installing.md says how to "
    "build it again"
)


class LoadedScorer:
    """`announce` is called at the start of each slow step."""

    def __init__(
        self, options: ScorerOptions, announce: Callable[[str], None] = lambda step: None
    ) -> None:
        self._options = options
        self._announce = announce
        self._warnings = [_NOT_REPACKED] if options.repacking_crashed else []
        self._files = [OpenFile(file) for file in options.files]
        header = GgufHeader.of_model(options)
        planned = placement.plan(options, header)
        shapes = self._load_as_many_layers_as_fit(header, planned)
        total = placement.total_layers(header)
        unused_gpu, shortfall = "", options.no_layer_fits
        if not (options.settings.is_cpu_only or options.no_layer_fits):
            unused_gpu = devices.unused_gpu()
            shortfall = self._shortfall(planned, self._model.layout.layers, total)
        self._warnings.append(unused_gpu or shortfall)
        self.engine = Engine(self.decoder, options.settings.cache_size, options.threads, shapes)
        model = self._model
        self.images = ImageEngine(model, options)
        self.info = ScorerInfo(
            parameters=llama.llama_model_n_params(model.handle),
            tensor_bytes=llama.llama_model_size(model.handle),
            repeatable=shapes.repeatable,
            gpu_layers=model.layout.layers,
            devices=tuple(device.name for device in model.layout.devices),
            warnings=tuple(filter(None, self._warnings)),
            hardware=Hardware(
                llama.llama_print_system_info().decode(errors="replace").strip(" |"),
                str(header.values.get("general.architecture")),
                total,
                tuple(device.description for device in model.layout.devices),
                unused_gpu,
                shortfall,
            ),
        )

    def require_unchanged(self) -> None:
        """The weights are mapped, so a write to the file is a write to the model."""
        for file in self._files:
            file.require_unchanged()

    def try_out(self, trial: Trial) -> list[Scored]:
        longest = max(len(span.tokens) for span in trial.work.spans)
        changes = trial.changes | {"initial_context": longest + trial.batch_size}
        options = replace(self._options, settings=self._options.settings.model_copy(update=changes))
        with closing(LlamaDecoder(self._model, options, trial.batch_size)) as decoder:
            return Engine(decoder, 0, options.threads, Shapes(Shape(trial.batch_size))).run(
                trial.work
            )

    def _load_as_many_layers_as_fit(self, header: GgufHeader, planned: Layout) -> Shapes:
        """A device may have less memory than it reports, so we retry with fewer layers."""
        layers, total = planned.layers, placement.total_layers(header)
        while True:
            if (server := self._options.server) and 2 * server.gpu_layers > total > 2 * layers:
                raise LoadError(
                    f"llama-server runs on a GPU, and only {layers} of our {total} layers would. "
                    "For the local engine, which is then slower, use --engine local"
                )
            if planned.devices and not layers:
                # Merely asking a GPU for its free memory takes some, until this process ends.
                raise NoLayerFits(self._shortfall(planned, 0, total))
            try:
                return self._load(header, planned.with_layers(layers))
            except LoadError as error:
                is_fixed = self._options.settings.gpu_layers is not None
                if not layers or is_fixed or isinstance(error, NewerModel):
                    raise
            layers = layers * 3 // 4

    def _load(self, header: GgufHeader, layout: Layout) -> Shapes:
        options, names = self._options, ", ".join(device.name for device in layout.devices)
        self._announce(f"loading {layout.layers} layers on {names}" if names else "loading")
        if not (layout.layers or options.settings.fast):
            devices.drop_blas()
        try:
            self._model = LlamaModel(options, header, layout)
        except NewerModel:
            raise
        except LoadError as error:
            cure = "lower scorer.gpu_layers" if layout.layers else "set scorer.repack to false"
            raise LoadError(f"{error}. If memory is short, {cure}") from None
        with ExitStack() as on_failure:
            on_failure.callback(self._model.close)
            _refuse_unscorable(self._model)
            shapes = self._open_decoder(on_failure)
            on_failure.pop_all()
        return shapes

    def _open_decoder(self, on_failure: ExitStack) -> Shapes:
        options, settings, model = self._options, self._options.settings, self._model
        if model.is_on_devices:
            self.decoder = self._largest_decoder()
            return Shapes(Shape(self.decoder.batch_size))
        if not settings.fast:
            self.decoder = LlamaDecoder(model, options, min(LARGE_BATCH, settings.least_batch))
            on_failure.callback(self.decoder.close)
            on_cpu = not model.layout.layers
            if shapes := verdicts.find_shapes(self.decoder, options, on_cpu, self._announce):
                return shapes
            self.decoder.close()
        self.decoder = LlamaDecoder(model, options, settings.least_batch)
        if not settings.fast:
            self._warnings.append(
                "with this model and hardware, scores move slightly with the shape of a batch, "
                "so the fast settings are used; cache_prompt: false still gives repeatable scores"
            )
        return Shapes(Shape(settings.least_batch))

    def _largest_decoder(self) -> LlamaDecoder:
        """A GPU's kernels depend on the batch, so no shape of batch would repeat."""
        options, model = self._options, self._model
        with closing(LlamaDecoder(model, options, options.settings.least_batch)) as least:
            larger = sizing.larger_sizes(least, model, options)
        for batch_size, sizes in larger:
            with suppress(LoadError):
                return LlamaDecoder(model, options, batch_size, sizes)
        return LlamaDecoder(model, options, options.settings.least_batch)

    def _shortfall(self, planned: Layout, layers: int, total: int) -> str:
        """A warning, if fewer layers are on a device than the user would expect."""
        settings, server = self._options.settings, self._options.server
        if settings.gpu_layers and not planned.devices:
            return (
                "scorer.gpu_layers is set, but this build of llama-cpp-python finds no GPU, so "
                "scoring runs on the CPU; docs/installing.md has the GPU installs"
            )
        if planned.devices and settings.gpu_layers is None and layers < total:
            names = ", ".join(device.name for device in planned.devices)
            cause = "no more fit in the free memory"
            cure = "lower scorer.device_margin or scorer.initial_context, or add scorer.rpc"
            if server:
                cause = "llama-server sleeps, and will need it" if server.is_asleep else cause
                cure = (
                    "score without llama-server (scoreproxy --model FILE, or lm-eval's "
                    "pretrained=FILE), or give llama-server a smaller -c or -ngl"
                )
            return (
                f"{layers} of {total} layers are on {names} and the rest on the CPU, which is "
                f"slower: {cause}. For the whole device, {cure}"
            )
        return ""


def _refuse_unscorable(model: LlamaModel) -> None:
    is_causal = model.header.values.get(model.header.key("attention.causal"), True)
    if llama.llama_model_is_diffusion(model.handle):
        kind = "a diffusion"
    elif llama.llama_model_has_encoder(model.handle):
        kind = "an encoder"
    elif model.header.number("pooling_type") or not is_causal:
        kind = "an embedding"
    else:
        return
    raise Unscorable(f"this is {kind} model, and scoring needs one that predicts the next token")
