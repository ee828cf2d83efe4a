"""The checks. Each gives findings, and every finding that is not a pass names its cure."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np

from proxy.check.findings import Finding
from proxy.check.sample import Subject, named, naming_tops, tops
from scorer.agreement import LEAST_NOISE, MOST_NOISES_ACROSS_DEVICES, distance
from scorer.options import ScorerOptions
from scorer.scores import Floats
from scorer.work import Span

_MUCH_FASTER = 1.5


class Reference(NamedTuple):
    """Trusted scores of some tokens. `spans` ask another run for those same tokens."""

    spans: list[Span]
    scores: Floats
    noise: float  # how far rounding alone moves them

    @classmethod
    async def of(cls, subject: Subject, options: ScorerOptions, spans: list[Span]) -> "Reference":
        results = await subject.together(spans)
        spans, scores = naming_tops(spans, results), tops(results)
        control = await subject.rounded_otherwise(spans, options.settings.quantises_cache)
        return cls(spans, scores, max(distance(scores, named(control)), LEAST_NOISE))


def devices(subject: Subject, options: ScorerOptions) -> Finding:
    info = subject.model.describe().info
    assert info and info.hardware
    hardware = info.hardware
    names = [f"{name} ({kind})" for name, kind in zip(info.devices, hardware.devices, strict=True)]
    figures = {
        "build": hardware.build,
        "architecture": hardware.architecture,
        "parameters": info.parameters,
        "tensor_bytes": info.tensor_bytes,
        "cache_types": options.settings.cache_types,
        "threads": options.threads,
        "devices": names,
        "gpu_layers": info.gpu_layers,
        "layers": hardware.layers,
    }
    where = f"the CPU, with {options.threads} threads"
    if info.gpu_layers:
        where = f"{', '.join(names)}, with {info.gpu_layers} of its {hardware.layers} layers"
    summary = f"the model runs on {where}. The build has {hardware.build}"
    if hardware.unused_gpu:
        cure = (
            "install a GPU build of llama-cpp-python or mend its driver (docs/installing.md), or "
            "score on a llama-server that uses the GPU, with --engine server."
        )
        summary = f"a GPU lies unused, and {summary}"
        return Finding("devices", "fail", summary, cure, figures, hardware.unused_gpu)
    if hardware.shortfall:
        return Finding("devices", "warn", summary, hardware.shortfall, figures)
    return Finding("devices", "pass", summary, "", figures)


def _judged(check: str, what: str, gap: float, noise: float, cure: str) -> Finding:
    summary = f"{what} by {gap:.2g} nats, and this model's own rounding is {noise:.2g}"
    figures = {"distance": round(gap, 6), "noise": round(noise, 6)}
    if gap <= MOST_NOISES_ACROSS_DEVICES * noise:
        return Finding(check, "pass", summary, "", figures)
    return Finding(check, "fail", summary, cure, figures)


async def accuracy(subject: Subject, name: str, reference: Reference) -> Finding:
    ways = (subject.together, subject.alone, subject.from_the_cache)
    gap = max([distance(reference.scores, named(await way(reference.spans))) for way in ways])
    cure = (
        "do not publish this device's scores. Set scorer.gpu_layers to 0, or try another driver or "
        "backend, and report this with the file of --json."
    )
    what = "the device differs from the CPU"
    return _judged(f"accuracy, {name}", what, gap, reference.noise, cure)


async def repeatability(subject: Subject, check: str, spans: list[Span]) -> Finding:
    alone = tops(await subject.alone(spans))
    others = {
        "again": tops(await subject.alone(spans[:1])),
        "batched": tops(await subject.together(spans)),
        "cached": tops(await subject.from_the_cache(spans)),
    }
    moves = {way: float(np.abs(run - alone[: len(run)]).max()) for way, run in others.items()}
    is_promised = subject.model.describe().repeatable
    figures = {"promised": is_promised} | {way: round(move, 6) for way, move in moves.items()}
    if not any(moves.values()):
        summary = "the same bits alone, again, batched and cached"
        return Finding(check, "pass", summary, "", figures)
    moved = ", ".join(f"{move:.2g} {way}" for way, move in moves.items() if move)
    summary = f"against a run alone, a score moves by up to these many nats: {moved}"
    if is_promised:
        cure = (
            "the scorer's own test at load missed this, so its status is wrong here. Set "
            "scorer.fast, which promises nothing, and report this with the file of --json."
        )
        return Finding(check, "fail", summary, cure, figures)
    cure = "for the same bits in every run, use the local engine on the CPU, without --fast."
    if not moves["again"] and subject.model.describe().whole_rows:
        cure = "for the same bits in every run, send cache_prompt: false, which is slower."
    return Finding(check, "warn", summary, cure, figures)


async def agreement(local: Subject, options: ScorerOptions, server: Subject) -> Finding:
    cure = (
        "give the GGUF that llama-server loaded, and compare its checksum with the publisher's. "
        "If llama-server has flags that we cannot see, set upstream_flags or use "
        "--engine server."
    )
    length = min(len(local.ids), len(server.ids))
    if not np.array_equal(local.ids[:length], server.ids[:length]):
        return Finding("agreement", "fail", "llama-server tokenizes the text otherwise", cure)
    spans = next(iter(local.questions().values()))
    theirs = await server.together(spans)
    ours = await local.together(spans := naming_tops(spans, theirs))
    control = await local.rounded_otherwise(spans, options.settings.quantises_cache)
    noise = max(distance(named(ours), named(control)), LEAST_NOISE)
    gap = distance(named(ours), tops(theirs))
    return _judged("agreement", "llama-server differs from the file", gap, noise, cure)


async def speed(subjects: list[Subject]) -> AsyncIterator[Finding]:
    on_the_file = None
    for subject in subjects:
        speeds = await subject.speeds()
        summary = (
            f"{speeds['text']:,} tokens a second on a text, and {speeds['multiple_choice']:,} on "
            "multiple choice"
        )
        finding = Finding(
            f"speed, {subject.model.describe().engine} engine", "pass", summary, "", speeds
        )
        if on_the_file and speeds["multiple_choice"] > _MUCH_FASTER * on_the_file:
            cure = "llama-server is the faster here, so score on it, with --engine server."
            finding = finding._replace(result="warn", cure=cure)
        on_the_file = speeds["multiple_choice"]
        yield finding
