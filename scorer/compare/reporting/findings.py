"""The verdict: the sentences that say what the results show."""

import itertools
import math
from collections.abc import Iterator

from scorer.compare import statistics
from scorer.compare.reporting import notes, tables
from scorer.compare.results import Accuracy, Comparison

_NEAR_THE_FLOOR = 2  # times the noise floor


def add_to(comparison: Comparison) -> None:
    comparison.closest = closest(comparison)
    parts = (on_tokenizers, _on_divergence, _on_noise, _on_accuracy, _on_other_metrics)
    comparison.findings = [sentence for part in parts for sentence in part(comparison)]
    comparison.notes[:0] = notes.notes(comparison)


def ranked(comparison: Comparison) -> list[int]:
    """The indices of the candidates that have a KL, from the lowest."""
    means = {n: c.kl.mean for n, c in enumerate(comparison.candidates) if c.kl}
    return sorted(means, key=means.__getitem__)


def closest(comparison: Comparison) -> int | None:
    """The reference itself is no rival. A lower bound that comes first leaves the matter open."""
    candidates, own = comparison.candidates, comparison.reference.system_fingerprint
    rivals = [n for n in ranked(comparison) if candidates[n].system_fingerprint != own]
    return rivals[0] if len(rivals) > 1 and not candidates[rivals[0]].kl_is_lower_bound else None


def closest_label(comparison: Comparison) -> str:
    """It says so if the data leaves open that another candidate is the closest."""
    own = comparison.reference.system_fingerprint
    rivals = {n for n, c in enumerate(comparison.candidates) if c.system_fingerprint != own}
    tied = ({pair.first, pair.second} for pair in comparison.pairs if not pair.distinguishable)
    is_open = any(comparison.closest in both and both <= rivals for both in tied)
    return "closest, but not surely" if is_open else "closest"


def on_tokenizers(comparison: Comparison, is_public: bool = False) -> list[str]:
    found = [
        f"{candidate.name} {difference.public_message if is_public else difference.message}."
        for candidate in comparison.candidates
        for difference in (candidate.tokenizer.differences if candidate.tokenizer else ())
    ]
    if found and comparison.tokens:
        found.append("KL does not show this, since every model was given the reference's tokens.")
    return found


def _on_divergence(comparison: Comparison) -> Iterator[str]:
    candidates, pairs = comparison.candidates, comparison.pairs
    order = [candidates[n] for n in ranked(comparison)]
    if order and not comparison.has_intervals:
        yield (
            f"These {comparison.tokens:,} tokens are too few for intervals, which take at least "
            f"{statistics.FEWEST_BLOCKS} different windows or chats of like size."
        )
        if pairs:
            means = (f"{c.name} ({tables.kl_of(c)(c.kl.mean)})" for c in order if c.kl)
            yield f"By mean KL alone, from the lowest: {', '.join(means)}."
        return
    beaten: dict[int, str] = {}  # by a candidate's index, one that is smaller and closer
    for pair in pairs:
        closer, further = pair.first, pair.second
        if pair.kl_difference.value < 0:
            closer, further = further, closer
        a, b = candidates[closer], candidates[further]
        if a.kl_is_lower_bound:
            yield f"The KL of {a.name} is only a lower bound, so it may be further than {b.name}."
        elif not pair.distinguishable:
            yield f"This data cannot tell {a.name} and {b.name} apart by mean KL."
        elif (a.size_bytes or 0) < (b.size_bytes or 0):
            beaten.setdefault(further, a.name)
    if pairs and all(pair.distinguishable for pair in pairs):
        names = ", ".join(candidate.name for candidate in order)
        yield f"This data tells all candidates apart by mean KL. From the closest: {names}."
    for index, better in beaten.items():
        yield f"{better} is both smaller and closer than {candidates[index].name}."


def _on_noise(comparison: Comparison) -> Iterator[str]:
    floor = comparison.noise_floor
    limit = _NEAR_THE_FLOOR * floor.kl if floor and not floor.is_upper_bound else 0
    exact = (c for c in comparison.candidates if not c.kl_is_lower_bound)
    if names := [c.name for c in exact if c.kl and 0 < c.kl.mean <= limit]:
        yield (
            f"The KL of {tables.listed(names)} is at most twice the noise floor, so rounding alone "
            "could cause it."
        )


def _on_accuracy(comparison: Comparison) -> Iterator[str]:
    candidates = comparison.candidates
    scored = [candidate for candidate in candidates if candidate.tasks]
    for index, task in enumerate(comparison.reference.tasks):
        if task.groups or not scored:
            continue
        significant = statistics.holm([candidate.tasks[index].p_value for candidate in scored])
        differences = [
            f"{candidate.name} is {_verdict(candidate.tasks[index], task)} the reference"
            for candidate in itertools.compress(scored, significant)
        ]
        for pair in comparison.task_pairs:
            if pair.distinguishable and (pair.task, pair.metric) == (task.task, task.metric):
                first, second = candidates[pair.first], candidates[pair.second]
                verdict = _verdict(first.tasks[index], second.tasks[index])
                differences.append(f"{first.name} is {verdict} {second.name}")
        place = f"On {task.task} ({task.metric})"
        if not differences:
            yield f"{place}, this data cannot tell any two models apart."
        elif len(differences) == math.comb(len(scored) + 1, 2):
            yield f"{place}, {'; '.join(differences)}."
        else:
            yield f"{place}, {'; '.join(differences)}. This data cannot tell other models apart."


def _verdict(first: Accuracy, second: Accuracy) -> str:
    return "better than" if first.accuracy.value > second.accuracy.value else "worse than"


def _on_other_metrics(comparison: Comparison) -> Iterator[str]:
    scored = [candidate for candidate in comparison.candidates if candidate.task_metrics]
    for index, ours in enumerate(comparison.reference.task_metrics):
        theirs = [candidate.task_metrics[index] for candidate in scored]
        if ours.groups or all(measure.p_value is None for measure in theirs):
            continue
        significant = statistics.holm([measure.p_value for measure in theirs])
        differences = "; ".join(
            f"{c.name} is {'above' if m.value.value > ours.value.value else 'below'} the reference"
            for c, m in itertools.compress(zip(scored, theirs, strict=True), significant)
        )
        none = "this data cannot tell any candidate from the reference"
        yield f"On {ours.task} ({ours.metric}), {differences or none}."
