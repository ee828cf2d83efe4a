"""An upstream that is down, that leads back to the proxy, or that is a balancer."""

import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from support import models, oracle, servers
from support.replies import E, assert_error
from support.texts import random_ids

SCORING = E | {"prompt": "a b", "max_tokens": 0}
BALANCER = """
global
    log stdout format raw local0
defaults
    mode http
    log global
    option httplog
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen llama
    bind 127.0.0.1:{}
    balance roundrobin
    server first 127.0.0.1:{}
    server second 127.0.0.1:{}
"""


@contextmanager
def behind_a_balancer(folder, *flags_of_second, upstream_flags="-c 2048"):
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(servers.llama_server(models.path("tiny"), *flags))
            for flags in ((), flags_of_second)
        )
        port, config = servers.free_port(), folder / "haproxy.cfg"
        config.write_text(BALANCER.format(port, first.port, second.port))
        balancer = stack.enter_context(servers.Server(["haproxy", "-f", config], port).wait_for())
        yield stack.enter_context(servers.proxy(balancer, wait=None, upstream_flags=upstream_flags))


def test_a_round_robin_balancer_gets_scores_for_a_bounded_number_of_requests(tmp_path):
    ids = random_ids(0, 20)
    with behind_a_balancer(tmp_path) as proxy:
        for _ in range(20):
            oracle.assert_close(proxy.scores(ids), oracle.scores("tiny", ids))
            proxy.upstream.get("/health")  # so that the next request meets the other server
        assert proxy.log.count("has loaded") == 1 and proxy.log.count("were probed") <= 2
        assert 20 <= proxy.upstream.log.count("GET /props") <= 50


def test_a_balancer_gets_no_score_from_the_server_engine(tmp_path):
    with behind_a_balancer(tmp_path, "-ctk", "q4_0", upstream_flags="") as proxy:
        for _ in range(6):
            reply = proxy.post("/v1/completions", SCORING)
            assert reply.status_code in (502, 503) and "balancer" in reply.text


def test_a_balancer_over_servers_that_differ_is_refused(tmp_path):
    with behind_a_balancer(tmp_path, "-c", 1024) as proxy:
        for turn in range(40):
            reply = proxy.post("/v1/completions", SCORING)
            if reply.status_code == 502:
                break
            for _ in range(turn % 2):
                proxy.upstream.get("/health")
        assert_error(reply, 502, "different models or settings")


@pytest.mark.parametrize("upstream", ["localhost:{}", "http://127.0.0.1:{}/scoreproxy/models/a"])
def test_an_upstream_that_is_the_proxy_itself_is_refused(upstream):
    port = servers.free_port()
    command = [servers.SCOREPROXY, "--listen", f":{port}", "--upstream", upstream.format(port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "leads back to scoreproxy" in done.stderr
    assert "Traceback" not in done.stderr


def test_status_metrics_and_log_show_an_outage():
    with servers.pair(models.path("tiny"), limits_health_timeout=1) as proxy:
        assert proxy.status()["upstream"] == "up" and proxy.metric("upstream_up") == 1
        weights = models.path("tiny").stat().st_size
        assert proxy.status()["scorer_memory_bytes"] > weights / 2
        assert proxy.metric("scorer_memory_bytes") > weights / 2
        assert_error(proxy.post("/v1/completions", SCORING | {"n": "secret"}), 400)
        proxy.upstream.process.send_signal(signal.SIGSTOP)
        servers.wait_until(lambda: proxy.status()["upstream"] == "frozen", 10)
        proxy.upstream.stop()
        assert proxy.status()["upstream"] == "down" and proxy.metric("upstream_up") == 0
        assert_error(proxy.post("/v1/completions", SCORING), 502, "(could not connect)")
        for status in (400, 502):
            assert proxy.log.count(f"route=/v1/completions status={status} ") == 1
        assert "secret" not in proxy.log
