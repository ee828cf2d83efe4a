"""A router's models take turns at the loaded scorers."""

import asyncio

import pytest

from proxy.models.slots import ScorerSlots

pytestmark = pytest.mark.quick


class Loadable:
    """Stands for a model and its scorer, and notes each load."""

    def __init__(self, name, slots, loads):
        self.load_seconds = None
        self._name, self._slots, self._loads = name, slots, loads
        self._is_loaded, self._users = False, 0

    async def stop(self):
        assert not self._users
        self._is_loaded = False
        await asyncio.sleep(0)

    async def score(self):
        async with self._slots.hold(self):
            self._users += 1
            if not self._is_loaded:
                self._is_loaded, self.load_seconds = True, 0.02
                self._loads.append(self._name)
            await asyncio.sleep(0.001)
            self._users -= 1


def three_models():
    slots, loads = ScorerSlots(1), []
    return loads, *(Loadable(name, slots, loads) for name in "abc")


def test_waiting_requests_are_grouped_by_model():
    async def run():
        loads, *models = three_models()
        await asyncio.gather(*(model.score() for model in models * 10))
        return loads

    assert asyncio.run(run()) == ["a", "b", "c"]


def test_a_model_that_is_always_busy_gives_way_and_a_waiter_may_leave():
    async def run():
        loads, a, b, c = three_models()

        async def client():
            while True:
                await a.score()

        busy = [asyncio.create_task(client()) for _ in range(3)]
        leaving = asyncio.create_task(c.score())
        await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait_for(b.score(), 10)
        await asyncio.wait_for(a.score(), 10)
        assert not any(task.done() for task in busy)
        return loads

    assert asyncio.run(run()) == ["a", "b", "a"]
