"""The command's rows on a Ray cluster. Ray Data schedules them, and retries those of a lost actor.

Rows are read on the command's own node, and their scores come back to it. So only the model must be
on every node, and a run resumes and writes as it does without Ray.
"""

import argparse
import logging
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray

from scorer.dataset import dispatch, reading
from scorer.dataset.assignment import Assignment, Scoring
from scorer.dataset.ray import BATCH_ROWS, open_in_actor, placement, portable
from scorer.errors import InputError, ModelMismatch, ScorerError
from scorer.reader.files import InputFile

_CHUNKS_PER_ACTOR = 8  # at least, so that the actors of a short run end at about the same time

# Each of Ray's rows is a pickled chunk of ours, since a user's rows may have no Arrow type.
Batch = dict[str, Any]


@dataclass
class _Actor:
    model: str
    arguments: dict[str, Any]
    fingerprint: str
    assignment: Assignment

    @cached_property
    def _scorer(self) -> dispatch.Worker:
        scorer = open_in_actor(self.model, self.arguments)
        if (found := scorer.fingerprint) != self.fingerprint:
            raise ModelMismatch(f"its model is {found}, and not {self.fingerprint}")
        return dispatch.worker_for(scorer, self.assignment)

    def __call__(self, batch: Batch) -> Batch:
        (chunk,), tokens = map(pickle.loads, batch["chunk"]), list[int]()
        result: object
        try:
            scorings = self._scorer.score_rows([content for _, content in chunk], tokens.append)
            result = [(chunk[place][0], scoring) for place, scoring in scorings], sum(tokens)
        except ScorerError as error:  # returned, or Ray would bury the cause in tracebacks
            result = ScorerError(f"on the node {ray.util.get_node_ip_address()}: {error}")
        return {"result": [pickle.dumps(result)]}


@dataclass
class Source:
    given: argparse.Namespace
    arguments: dict[str, Any]  # of `Scorer`
    fingerprint: str
    assignment: Assignment
    inputs: Sequence[InputFile]

    def __call__(
        self, is_scored: bytes, on_tokens: Callable[[int], object]
    ) -> Generator[tuple[int, Scoring], None, None]:
        _connect(self.given.ray)
        try:
            for batch in self._dataset(is_scored).iter_batches(batch_size=None):
                for result in map(pickle.loads, batch["result"]):
                    if isinstance(result, ScorerError):
                        raise result
                    on_tokens(result[1])
                    yield from result[0]
        except ray.exceptions.RayError as error:
            raise ScorerError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from None
        finally:
            ray.shutdown()

    def _dataset(self, is_scored: bytes) -> Any:
        given, (model, arguments) = self.given, portable(self.given.model, self.arguments)
        actors = placement(given.actors, given.gpus_per_actor, arguments.get("threads"))
        fair = is_scored.count(0) // (_CHUNKS_PER_ACTOR * actors["compute"].max_size)
        inputs = [file._replace(path=file.path.absolute()) for file in self.inputs]
        assignment = self.assignment

        def read(_: Batch) -> Iterator[Batch]:
            rows = reading.unscored(inputs, assignment, is_scored)
            for chunk in reading.chunks(rows, min(max(fair, 1), BATCH_ROWS)):
                yield {"chunk": [pickle.dumps(chunk)]}

        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        source = ray.data.range(1).map_batches(read, num_cpus=0, label_selector=here)
        own = model, arguments, self.fingerprint, self.assignment
        return source.map_batches(_Actor, batch_size=1, fn_constructor_args=own, **actors)


def _connect(address: str) -> None:
    if address.startswith("ray://"):
        raise InputError("Ray Data needs to run on a node of the cluster; there, use --ray auto")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ScorerError(f"cannot join the Ray cluster at {address}: {error}") from None
    logging.getLogger("ray.data").setLevel(logging.WARNING)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False  # the command has its own
    context.target_max_block_size = 1  # each chunk is a task, and is saved when that ends
