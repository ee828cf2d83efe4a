"""The sentences that say where the results are weak, or hold only with a condition."""

from collections.abc import Iterator

from scorer.commands.messages import listed
from scorer.compare.results import Candidate, Comparison, ModelResult

_ENOUGH_WINDOWS = 20
_ENOUGH_IN_TAIL = 10
_ENOUGH_QUESTIONS = 100
_MORE_BITS = 1.1


def notes(comparison: Comparison) -> Iterator[str]:
    yield from _on_data(comparison)
    reference, binding = comparison.reference, comparison.llama_cpp_python
    if comparison.tokens and binding and reference.llama_cpp_python not in ("", binding):
        yield (
            f"The reference was scored with llama-cpp-python {reference.llama_cpp_python}, and "
            f"the candidates with {binding}, so KL includes their differences."
        )
    if served := [model.name for model in comparison.models if model.is_served and not model.error]:
        is_bound = any(c.kl and c.is_served for c in comparison.candidates)
        bound = " It shows only its likeliest tokens, so each KL is a lower bound." * is_bound
        yield (
            f"For {listed(served)}, llama-server shows neither the file's hash nor its settings, "
            f"such as the KV cache type, and the size counts only the tensors.{bound}"
        )
    for candidate in (c for c in comparison.candidates if not (c.error or c.is_served)):
        yield from _on_candidate(comparison, candidate)
    least = _MORE_BITS * (reference.bits_per_weight or 0)
    finer = [c.name for c in comparison.candidates if c.kl and (c.bits_per_weight or 0) > least]
    if finer and not reference.transformers and least < _MORE_BITS * 15:
        yield (
            f"The reference has fewer bits per weight than {listed(finer)}, so the figures hold "
            "its error too. Name the most precise model first."
        )


def _on_data(comparison: Comparison) -> Iterator[str]:
    tokens = comparison.tokens
    if repeated := comparison.repeated_windows:
        yield (
            f"{repeated:,} windows or chats repeat earlier ones. They count in the means, and do "
            "not narrow the intervals."
        )
    if comparison.has_intervals and comparison.windows - repeated < _ENOUGH_WINDOWS:
        yield f"With only {comparison.windows - repeated} windows, the intervals are rough."
    thin = [f"{q:g}%" for q in (90, 99, 99.9) if tokens * (100 - q) / 100 < _ENOUGH_IN_TAIL]
    if tokens and thin:
        yield (
            f"Too little data for KL at {listed(thin)}: fewer than {_ENOUGH_IN_TAIL} of the "
            f"{tokens:,} tokens lie above."
        )
    tasks = (column for column in comparison.grid.columns if column.is_percent)
    few = [task.name for task in tasks if task.questions and task.questions < _ENOUGH_QUESTIONS]
    if few:
        yield (
            f"Too little data in {listed(few)}: under {_ENOUGH_QUESTIONS} "
            "questions show only a large difference in accuracy."
        )


def _on_candidate(comparison: Comparison, candidate: Candidate) -> Iterator[str]:
    reference, name, kl = comparison.reference, candidate.name, candidate.kl
    if candidate.system_fingerprint == reference.system_fingerprint and kl and kl.mean:
        yield (
            f"{name} is the reference itself, so its KL of {kl.mean:.2g} is the rounding of this "
            "hardware and placement. Smaller differences mean nothing."
        )
    if kl and _cache_types(candidate) != _cache_types(reference):
        is_plain = {*_cache_types(candidate)} <= {"f16", "f32"}
        if not (is_plain and reference.transformers) and None not in _cache_types(candidate):
            yield (
                f"{name} has another KV cache type. Its size leaves the cache out, and its numbers "
                f"hold for windows of up to {comparison.longest_window:,} tokens."
            )


def _cache_types(model: ModelResult) -> list[object]:
    return [model.settings.get(f"cache_type_{side}") for side in "kv"]
