"""Scores a Ray Data data set as `scoreproxy-score` scores a file. docs/data.md is the manual."""

import dataclasses
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import ray

from scorer import identity, system
from scorer.dataset import arrow, dispatch
from scorer.dataset.assignment import Assignment
from scorer.dataset.options import Options
from scorer.dataset.scoring import DEFAULTS
from scorer.errors import InputError
from scorer.library.scorer import Scorer
from scorer.opening import names
from scorer.opening.opener import Path
from scorer.reader import columnar, shapes

__all__ = ["BatchScorer", "score_dataset"]

BATCH_ROWS = 64  # a lost actor loses its batch, and a short run needs many to use every actor
_OPTIONS = {field.name for field in dataclasses.fields(Options)}


class BatchScorer:
    """A mapper for `Dataset.map_batches` with `batch_format="pyarrow"`. It holds one model.

    `columns` are the data set's, from which every actor takes the same shape of row: its blocks
    may differ. `arguments` are the command's options, such as `tokens=True`, and those of `Scorer`.
    """

    def __init__(self, model: Path, columns: Sequence[str] = (), **arguments: Any) -> None:
        if not columns:
            raise InputError("BatchScorer needs columns=dataset.columns()", "columns")
        self._assignment = _assignment(columns, arguments)
        own = {name: value for name, value in arguments.items() if name not in _OPTIONS}
        self._scorer = dispatch.worker_for(open_in_actor(model, own), self._assignment)

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, pa.Table):
            raise InputError('BatchScorer takes Arrow tables; pass batch_format="pyarrow"')
        assignment, unread = self._assignment, dict[str, None]()
        contents = [assignment.content(row, unread) for row in columnar.values(batch)]
        if unread:
            warnings.warn(f"These columns play no part: {shapes.listed(unread)}.", stacklevel=1)
        scorings = dict(self._scorer.score_rows(contents))
        rows = [(n, added) for n in range(len(batch)) for added in assignment.output(scorings[n])]
        if len(rows) > len(batch):
            batch = batch.take([index for index, _ in rows])
        for name, array in arrow.added_arrays(assignment, [added for _, added in rows]).items():
            batch = batch.append_column(name, array)
        return batch


def _assignment(columns: Sequence[str], arguments: Mapping[str, Any]) -> Assignment:
    options = Options(**{name: arguments[name] for name in _OPTIONS & {*arguments}})
    return dispatch.assignment_for(columns, options)


def score_dataset(
    dataset: Any,
    model: Path,
    *,
    actors: int | None = None,
    gpus_per_actor: float | None = None,
    batch_size: int = BATCH_ROWS,
    columns: Sequence[str] | None = None,
    **arguments: Any,
) -> Any:
    """Maps a `BatchScorer` over a data set, by default with an actor for each GPU, or else node."""
    model, arguments = portable(model, arguments)
    columns = columns or dataset.columns() or ()
    _assignment(columns, arguments)  # a mistake is named here, and not in an actor's traceback
    return dataset.map_batches(
        BatchScorer,
        batch_format="pyarrow",
        batch_size=batch_size,
        fn_constructor_args=[model, columns],
        fn_constructor_kwargs=arguments,
        **placement(actors, gpus_per_actor, arguments.get("threads")),
    )


def portable(model: Path, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """An actor has another working directory. A model's name is looked up again on each node."""
    if lora := arguments.get("lora"):
        scales = lora.items() if isinstance(lora, Mapping) else [(lora, 1.0)]
        arguments = arguments | {"lora": {identity.absolute(path): s for path, s in scales}}
    is_path = not (names.is_address(model) or names.is_name(model))
    return identity.absolute(model) if is_path else os.fspath(model), arguments


def placement(actors: int | None, gpus: float | None, threads: int | None) -> dict[str, Any]:
    """The arguments of `map_batches` that give each actor its share of the cluster."""
    if not ray.is_initialized():
        ray.init()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus is None:
        gpus = int(any(node.get("GPU") for node in nodes))
    if not 0 <= gpus < math.inf:
        raise InputError("the GPUs for each actor must be 0 or more", "gpus_per_actor")
    nodes = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpus]
    if not nodes:
        raise InputError(
            f"no node of this Ray cluster has a CPU{f' and {gpus:g} GPUs' * bool(gpus)}"
        )
    slots = [int(node["GPU"] / gpus) if gpus else 1 for node in nodes]
    actors = actors or sum(slots)
    rounds = math.ceil(actors / sum(slots))
    # Ray's other tasks, such as reading, would never run if the actors held every CPU.
    share = min((n["CPU"] - 1) / (rounds * own) for n, own in zip(nodes, slots, strict=True))
    return {
        "compute": ray.data.ActorPoolStrategy(size=actors),
        "num_cpus": int(threads) if threads else math.floor(share),
        "num_gpus": gpus,
    }


def open_in_actor(model: Path, arguments: dict[str, Any]) -> Scorer:
    """Actors may share a node, so by default each has no more threads than Ray gave it CPUs."""
    if ray.is_initialized() and (context := ray.get_runtime_context()).get_actor_id():
        cpus = max(int(context.get_assigned_resources().get("CPU", 0)), 1)
        if not names.is_address(model):
            arguments = {"threads": min(cpus, system.usable_cores()), **arguments}
    return Scorer(model, **DEFAULTS | arguments)
