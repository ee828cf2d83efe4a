"""data_parallel_size: several scoring processes behind one model."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from scorer import InputError, LoadError, Scorer
from scorer.llama.devices import Device
from scorer.llama.placement import _share_of_replica
from scorer.options import ScorerOptions, ScorerSettings
from support import models, oracle, servers
from support.servers import wait_until
from support.texts import random_ids

CONTEXTS = [random_ids("shots", 30) + random_ids(n, 300 if n < 2 else 25) for n in range(16)]
ENDINGS = [random_ids(f"ending {n}", 6) for n in range(3)]
PAIRS = [(context, ending) for context in CONTEXTS for ending in ENDINGS]
ITEMS = [{"context": context, "continuations": ENDINGS} for context in CONTEXTS]


@pytest.fixture(scope="module")
def expected():
    with Scorer(models.path("tiny"), threads=2) as scorer:
        return [score.logprob for score in scorer.score(PAIRS)]


def scorers(proxy):
    children = psutil.Process(proxy.process.pid).children()
    return [child for child in children if "scorer.worker.scoring" in child.cmdline()]


def scores(proxy, **fields):
    results = proxy.ask("/scoreproxy/score", items=ITEMS, **fields)["results"]
    return [answer["logprob"] for answers in results for answer in answers]


def test_two_replicas_give_the_bits_of_one_in_the_library(expected):
    with Scorer(models.path("tiny"), data_parallel_size=2) as scorer:
        assert [score.logprob for score in scorer.score(PAIRS)] == expected
        assert scorer.repeatable


def test_both_work_and_only_the_shots_are_decoded_twice_and_one_may_die(expected):
    with servers.scorer_alone(models.path("tiny"), scorer_data_parallel_size=2) as proxy:
        first, second = scorers(proxy)
        before = [process.cpu_times().user for process in (first, second)]
        assert scores(proxy) == expected
        assert first.cpu_times().user > before[0] and second.cpu_times().user > before[1]
        # Long and short contexts use different kernels, so even one replica has the shots twice.
        own = sum(len(context) - 30 + 3 * 5 for context in CONTEXTS)
        assert proxy.status()["tokens_decoded"] <= own + 4 * 30

        os.kill(second.pid, signal.SIGSTOP)  # so that it certainly holds work when it dies
        with ThreadPoolExecutor() as pool:
            decoded = proxy.status()["tokens_decoded"]
            scoring = pool.submit(scores, proxy, cache_prompt=False)
            wait_until(lambda: proxy.status()["tokens_decoded"] > decoded)
            assert not scoring.done()
            second.kill()
            assert scoring.result() == expected


def test_each_replica_has_its_device_and_one_that_is_gone_for_good_costs_no_result(expected):
    with servers.rpc_server() as first, servers.rpc_server() as second:
        both = {"scorer_rpc": f"{first.endpoint},{second.endpoint}", "scorer_data_parallel_size": 2}
        with servers.scorer_alone(models.path("tiny"), **both) as proxy:
            status = proxy.status()
            assert (len(status["devices"]), status["gpu_layers"]) == (2, 5)
            assert status["repeatable"] is False  # the two machines may differ
            second.stop()
            oracle.assert_close(scores(proxy), expected)
            assert second.endpoint in proxy.log and proxy.get("/health").status_code == 200


@pytest.mark.quick
def test_devices_are_shared_out_or_refused():
    def share(count, replica):
        options = ScorerOptions((), ScorerSettings(data_parallel_size=2), replica=replica)
        devices = [Device(f"CUDA{n}", n) for n in range(count)]
        return [device.handle for device in _share_of_replica(devices, options)]

    assert (share(4, 0), share(4, 1), share(3, 1), share(0, 1)) == ([0, 1], [2, 3], [1], [])
    with pytest.raises(LoadError, match="is 2, but the only devices are CUDA0"):
        share(1, 0)
    with pytest.raises(InputError, match="same number of servers for each of 2"):
        Scorer("model.gguf", data_parallel_size=2, rpc="127.0.0.1:1")
