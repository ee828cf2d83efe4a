"""The verdict: the sentences that say what the results show."""

from collections.abc import Iterator

from scorer.commands.messages import listed
from scorer.compare import statistics
from scorer.compare.reporting import notes, tables
from scorer.compare.results import Comparison

_NEAR_THE_FLOOR = 2  # times the noise floor


def add_to(comparison: Comparison) -> None:
    rivals = _rivals(comparison)  # a lower bound that comes first leaves the matter open
    if len(rivals) > 1 and not comparison.candidates[rivals[0]].kl_is_lower_bound:
        comparison.closest = rivals[0]
    parts = (on_tokenizers, _on_divergence, _on_noise, _on_tasks)
    comparison.findings = [sentence for part in parts for sentence in part(comparison)]
    comparison.notes[:0] = notes.notes(comparison)


def _by_kl(comparison: Comparison) -> list[int]:
    """The indices of the candidates that have a KL, from the lowest."""
    means = {n: c.kl.mean for n, c in enumerate(comparison.candidates) if c.kl}
    return sorted(means, key=means.__getitem__)


def headline(comparison: Comparison) -> int | None:
    """The column that ranks the models: KL if all have it, or else the tasks' mean, or a task."""
    kinds = [column.kind for column in comparison.grid.columns]
    is_shared = all(candidate.kl or candidate.error for candidate in comparison.candidates)
    wanted = ("kl", "mean", "task") if is_shared else ("mean", "task", "kl")
    return next((kinds.index(kind) for kind in wanted if kind in kinds), None)


def ranks(comparison: Comparison) -> dict[int, int]:
    """Each model's place in that column, by its row, from the first place."""
    if (n := headline(comparison)) is None:
        return {}
    grid = comparison.grid
    values = {row: cell.value for row, one in enumerate(grid.rows) if (cell := one.cells[n])}
    order = sorted(values, key=values.__getitem__, reverse=grid.columns[n].higher_is_better)
    return {row: place for place, row in enumerate(order, 1)}


def _rivals(comparison: Comparison) -> list[int]:
    """The candidates from the closest, without the reference itself."""
    candidates, own = comparison.candidates, comparison.reference.system_fingerprint
    return [n for n in _by_kl(comparison) if candidates[n].system_fingerprint != own]


def closest_label(comparison: Comparison) -> str:
    cells = (comparison.grid.rows[n + 1].cells[0] for n in _rivals(comparison)[1:])
    return "closest, but not surely" if any(cell and cell.mark for cell in cells) else "closest"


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
    order = [candidates[n] for n in _by_kl(comparison)]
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
            f"The KL of {listed(names)} is at most twice the noise floor, so rounding alone "
            "could cause it."
        )


def _on_tasks(comparison: Comparison) -> Iterator[str]:
    grid, level = comparison.grid, []
    for n, column in enumerate(grid.columns):
        marks = [(row.name, cell.mark) for row in grid.rows if (cell := row.cells[n])]
        if column.kind not in ("task", "mean") or len(marks) < 2:
            continue
        place = "the mean" if column.kind == "mean" else column.name
        best, tied = ([name for name, own in marks if own == mark] for mark in ("best", "tied"))
        if len(best + tied) == len(marks):
            level.append(place)
        else:
            rivals = f", but this data cannot tell that from {listed(tied)}" if tied else ""
            yield f"On {place}, {listed(best)} {'are' if best[1:] else 'is'} best{rivals}."
    if level:
        yield f"On {listed(level)}, this data cannot tell any model from the best."
