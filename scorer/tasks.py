"""Small asyncio patterns."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_background: set[asyncio.Task[Any]] = set()


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs all at once. The first failure cancels the rest and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def both(first: Coroutine[Any, Any, T], second: Coroutine[Any, Any, U]) -> tuple[T, U]:
    results: list[Any] = await together([first, second])
    return results[0], results[1]


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a background task. If it fails and nobody awaits it, nothing is logged."""
    task = asyncio.create_task(coroutine)
    _background.add(task)
    task.add_done_callback(_background.discard)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


def in_thread(function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, it neither waits for a free thread nor holds up the exit."""
    return asyncio.wrap_future(start_thread(function, *args))


def start_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """The future cannot be cancelled, so several tasks can safely wait for it."""

    def run(result: Future[T]) -> None:
        try:
            result.set_result(function(*args))
        except Exception as error:
            result.set_exception(error)
            del result  # the traceback holds this frame

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=run, args=[future], daemon=True).start()
    return future


class Once(Generic[T]):
    """Computes a result once for all callers, even if the first leaves. A failure is not kept."""

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None

    async def get(self, compute: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._task is None or (self._task.done() and self._task.exception()):
            self._task = spawn(compute())
        return await asyncio.shield(self._task)

    def peek(self) -> T | None:
        task = self._task
        return task.result() if task and task.done() and not task.exception() else None
