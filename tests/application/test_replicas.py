"""Two replicas behind HAProxy."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support import haproxy, models, servers
from support.harness import responses
from support.replies import E, assert_error
from support.servers import before_each_decode, wait_until
from support.texts import random_ids

SCORING = E | {"max_tokens": 0}


@pytest.fixture
def replicas(tiny):
    with servers.proxy(tiny.upstream) as first, servers.proxy(tiny.upstream) as second:
        yield first, second


def run_lm_eval(server):
    arguments = f"base_url={server.url}/v1/completions,num_concurrent=2,max_retries=1"
    return responses("local-completions", arguments, "own_choice")


def test_a_shared_prefix_meets_its_cache(replicas):
    with haproxy.balancer(replicas) as front:
        for question in range(12):
            for choice in range(3):
                front.scores(random_ids(question, 40) + random_ids(f"{question}{choice}", 2))
    decoded = [replica.status()["tokens_decoded"] for replica in replicas]
    # Round-robin would decode every prefix twice. The bound on load may move a request or two.
    assert all(decoded) and sum(decoded) < 1.4 * 12 * 40


def test_lm_eval_gets_the_same_scores_though_a_replica_is_killed(tiny, replicas):
    expected = run_lm_eval(tiny)
    with haproxy.balancer(replicas) as front, ThreadPoolExecutor() as pool:
        assert run_lm_eval(front) == expected
        victim = max(replicas, key=lambda replica: replica.status()["tokens_requested"])
        # Its scorer is frozen, so that it certainly holds a request when it dies.
        os.kill(victim.status()["scorer_pid"], signal.SIGSTOP)
        killing = pool.submit(
            lambda: (wait_until(lambda: victim.status()["queue_depth"]), victim.stop())
        )
        assert run_lm_eval(front) == expected
        killing.result()


def test_a_request_that_crashes_a_scorer_is_not_sent_to_the_next(tmp_path):
    env = before_each_decode(tmp_path, "if any(f.token == 666 for f in batch): os._exit(9)")
    start = partial(servers.scorer_alone, models.path("tiny"), "--fast", env=env)
    with start() as first, start() as second, haproxy.balancer([first, second]) as front:
        assert_error(front.post("/v1/completions", SCORING | {"prompt": [5, 666, 5]}), 503, "twice")
        assert [bool(r.status()["scorer_restarts"]) for r in (first, second)].count(True) == 1
