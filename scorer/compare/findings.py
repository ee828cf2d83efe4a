"""The sentences that say what the results show (findings) and where they are weak (notes)."""

import itertools
import math
from collections.abc import Iterator, Sequence

from scorer.compare import statistics, tables
from scorer.compare.results import Candidate, Comparison, ModelResult

_ENOUGH_WINDOWS = 20
_ENOUGH_IN_TAIL = 10
_ENOUGH_QUESTIONS = 100
_LOWER_MEAN = 0.9  # a note is added if mean KL falls to this share without first predictions


def findings(comparison: Comparison) -> list[str]:
    return [*_on_divergence(comparison), *_on_tasks(comparison)]


def _on_divergence(comparison: Comparison) -> Iterator[str]:
    candidates, pairs = comparison.candidates, comparison.pairs
    measured = [(c, c.kl) for c in candidates if c.kl]
    if measured and measured[0][1].interval is None:
        yield (
            f"Too little data: these {comparison.tokens:,} tokens give no intervals, and cannot "
            f"tell any candidates apart. That takes at least {statistics.FEWEST_BLOCKS} windows "
            "or chats of like size."
        )
        return
    beaten: dict[int, Candidate] = {}  # by a candidate's index, one that is smaller and closer
    for pair in pairs:
        closer, further = pair.first, pair.second
        if pair.kl_difference.value < 0:
            closer, further = further, closer
        a, b = candidates[closer], candidates[further]
        if not pair.distinguishable:
            yield f"This data cannot tell {a.name} and {b.name} apart by mean KL."
        elif (a.size_bytes or 0) < (b.size_bytes or 0):
            beaten.setdefault(further, a)
    if pairs and all(pair.distinguishable for pair in pairs):
        ranked = ", ".join(c.name for c, _ in sorted(measured, key=lambda item: item[1].mean))
        yield f"This data tells all candidates apart by mean KL. From the closest: {ranked}."
    for index, better in beaten.items():
        yield f"{better.name} is both smaller and closer than {candidates[index].name}."


def _on_tasks(comparison: Comparison) -> Iterator[str]:
    scored = [candidate for candidate in comparison.candidates if candidate.tasks]
    for index, task in enumerate(comparison.reference.tasks):
        if task.groups or not scored:
            continue
        flips = [candidate.tasks[index] for candidate in scored]
        significant, differences = statistics.holm([flip.p_value for flip in flips]), []
        for candidate, flip in itertools.compress(zip(scored, flips, strict=True), significant):
            verdict = _verdict(flip.wrong_to_right, flip.right_to_wrong)
            differences.append(f"{candidate.name} is {verdict} the reference")
        for pair in comparison.task_pairs:
            if pair.distinguishable and (pair.task, pair.metric) == (task.task, task.metric):
                first, second = (comparison.candidates[n].name for n in (pair.first, pair.second))
                verdict = _verdict(pair.only_first, pair.only_second)
                differences.append(f"{first} is {verdict} {second}")
        place = f"On {task.task} ({task.metric})"
        if not differences:
            yield f"{place}, this data cannot tell any two models apart."
        elif len(differences) == math.comb(len(scored) + 1, 2):
            yield f"{place}, {'; '.join(differences)}."
        else:
            yield f"{place}, {'; '.join(differences)}. This data cannot tell other models apart."


def _verdict(won: int, lost: int) -> str:
    return "better than" if won > lost else "worse than"


def notes(comparison: Comparison) -> Iterator[str]:
    reference, tokens = comparison.reference, comparison.tokens
    has_intervals = reference.perplexity and reference.perplexity.interval
    if has_intervals and comparison.windows < _ENOUGH_WINDOWS:
        yield f"With only {comparison.windows} windows, the intervals are rough."
    thin = [f"{q:g}%" for q in (90, 99, 99.9) if tokens * (100 - q) / 100 < _ENOUGH_IN_TAIL]
    if tokens and thin:
        yield (
            f"Too little data for KL at {_listed(thin)}: fewer than {_ENOUGH_IN_TAIL} of the "
            f"{tokens:,} tokens lie above."
        )
    few = [t.task for t in reference.tasks if not t.groups and t.questions < _ENOUGH_QUESTIONS]
    if few:
        yield (
            f"Too little data in {_listed(list(dict.fromkeys(few)))}: under {_ENOUGH_QUESTIONS} "
            "questions show only a large change in accuracy."
        )
    if reference.llama_cpp_python != comparison.llama_cpp_python:
        yield (
            f"The reference was scored with llama-cpp-python {reference.llama_cpp_python}, and "
            f"the candidates with {comparison.llama_cpp_python}, so KL includes their differences."
        )
    if lowered := [
        f"{tables.nats(c.kl_without_first)} for {c.name}"
        for c in comparison.candidates
        if c.kl and c.kl_without_first and c.kl_without_first < _LOWER_MEAN * c.kl.mean
    ]:
        yield (
            "The first prediction of a window has one token of context, and weighs heavily here. "
            f"Without it, mean KL is {_listed(lowered)}."
        )
    for candidate in comparison.candidates:
        is_same = candidate.system_fingerprint == reference.system_fingerprint
        if is_same and candidate.kl and candidate.kl.mean:
            yield (
                f"{candidate.name} is the reference itself, so its KL of {candidate.kl.mean:.2g} "
                "is the rounding of this hardware and placement. Smaller differences mean nothing."
            )
        if candidate.kl and _cache_types(candidate) != _cache_types(reference):
            yield (
                f"{candidate.name} has another KV cache type. Its size leaves the cache out, and "
                f"its numbers hold for windows of up to {comparison.longest_window:,} tokens."
            )


def _cache_types(model: ModelResult) -> list[object]:
    return [model.settings.get(f"cache_type_{side}") for side in "kv"]


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
