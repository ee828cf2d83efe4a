"""llama-server or the scorer dies or hangs, or a file is bad."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import models, oracle, servers, wire
from support.replies import FOREVER, E, assert_error, in_parallel
from support.servers import before_each_decode, is_running, wait_until
from support.texts import random_ids

SCORING = E | {"prompt": "a b", "max_tokens": 0}


def test_a_scorer_killed_in_mid_request_is_replaced_and_the_request_retried():
    ids = random_ids("kill", 2000)
    with servers.pair(models.path("tiny")) as proxy, ThreadPoolExecutor() as pool:
        first, scoring = proxy.status()["scorer_pid"], pool.submit(proxy.scores, ids)
        wait_until(lambda: proxy.status()["tokens_decoded"])
        os.kill(first, signal.SIGKILL)
        assert proxy.complete("a", max_tokens=2)["choices"]
        oracle.assert_close(scoring.result(), oracle.scores("tiny", ids))
        status = proxy.status()
        assert status["scorer_pid"] not in (None, first) and status["scorer_restarts"] == 1


def test_a_hung_scorer_is_replaced():
    with servers.scorer_alone(models.path("tiny"), scorer_stall_timeout=1) as proxy:
        first = proxy.status()["scorer_pid"]
        os.kill(first, signal.SIGSTOP)
        assert proxy.scores("a b") and not is_running(first)
        assert "stall_timeout" in proxy.log


def test_an_input_that_kills_the_scorer_fails_alone(tmp_path):
    # No input is known to abort libllama here, so one token is made to.
    env = before_each_decode(tmp_path, "if any(f.token == 666 for f in batch): os._exit(9)")
    prompts = [random_ids(n, 150) for n in range(6)]
    prompts[2][20] = 666
    with servers.scorer_alone(models.path("tiny"), env=env) as proxy:
        replies = in_parallel(
            lambda ids: proxy.post("/v1/completions", SCORING | {"prompt": ids}), prompts
        )
    assert [reply.status_code for reply in replies] == [200, 200, 503, 200, 200, 200]
    assert_error(replies[2], 503, "twice")
    assert replies[2].headers["Retry-After"]


# Metal's way: it computes nothing, logs an error, returns success, and refuses all later work.
FAILING_AS_METAL = """
import llama_cpp as llama
from scorer.llama import log
broken = set()
def decode(context, batch, real=llama.llama_decode):
    if context in broken:
        return -3
    if 666 not in batch.token[: batch.n_tokens]:
        return real(context, batch)
    broken.add(context)
    log.CALLBACK(4, b"command buffer 0 failed with status 5", None)
    return 0
def free(context, real=llama.llama_free):
    broken.discard(context)
    real(context)
llama.llama_decode, llama.llama_free = decode, free
"""


def test_a_batch_that_the_backend_fails_is_an_error_and_the_next_is_right(tmp_path):
    env, ids = (
        servers.preloaded(tmp_path, FAILING_AS_METAL, "scorer.worker.scoring"),
        random_ids(0, 60),
    )
    with servers.scorer_alone(models.path("tiny"), "--fast", env=env) as proxy:
        proxy.scores(ids[:40])
        failing = SCORING | {"prompt": [*ids[:40], 666, 5]}
        assert_error(proxy.post("/v1/completions", failing), 500, "failed with status 5")
        oracle.assert_close(proxy.scores(ids), oracle.scores("tiny", ids))
        assert proxy.status()["scorer_restarts"] == 0


def test_a_model_newer_than_the_binding(tmp_path):
    file = tmp_path / "new.gguf"
    file.write_bytes(models.path("tiny").read_bytes().replace(b"llama", b"novel"))
    with servers.scorer_alone(file, wait=None) as proxy:
        reply = proxy.post("/v1/completions", SCORING)
    assert_error(reply, 501, "'novel'", "newer than llama-cpp-python", "--engine server")
    assert "memory" not in reply.text


@pytest.mark.parametrize("flags", [[], ["--fast"]], ids=["at load", "in a request"])
def test_a_build_that_crashes_on_repacked_weights_scores_without_them(tmp_path, flags):
    # What GCC 12 makes of the AMX kernels.
    crash = "if self._model._params.use_extra_bufts: signal.raise_signal(signal.SIGILL)"
    env = before_each_decode(tmp_path, crash) | {"XDG_CACHE_HOME": str(tmp_path)}
    ids = random_ids(0, 20)
    with servers.scorer_alone(models.path("tiny"), *flags, env=env) as proxy:
        oracle.assert_close(proxy.scores(ids), oracle.scores("tiny", ids))
        assert proxy.log.count("they are not repacked") == 1


def test_a_message_that_cannot_be_read_is_an_error_and_no_hang(tmp_path):
    code = "from scorer.worker import messages\nmessages.Phase.__qualname__ = 'Renamed'\n"
    code += "messages.Renamed = messages.Phase"
    env = servers.preloaded(tmp_path, code, "scorer.worker.scoring")
    with servers.scorer_alone(models.path("tiny"), env=env, wait=None) as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 503, "while loading")
        assert "cannot read a message" in proxy.log


def test_a_dead_tokenizer_is_replaced(tiny):
    children = psutil.Process(tiny.process.pid).children()
    (tokenizer,) = (child for child in children if "scorer.worker.tokenizing" in child.cmdline())
    tokenizer.kill()
    assert tiny.tokenize("a b") == [81, 278]


def test_nan_is_a_500_for_its_own_request_only():
    prompts = [random_ids(n, 40) for n in range(8)]
    with servers.scorer_alone(models.path("broken"), "--fast") as proxy:
        bodies = [SCORING | {"prompt": ids} for ids in ([5, 666, 5], *prompts)]
        broken, *others = in_parallel(lambda body: proxy.post("/v1/completions", body), bodies)
    assert_error(broken, 500, "NaN")
    for ids, reply in zip(prompts, others, strict=True):
        scores = reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]
        oracle.assert_close(scores, oracle.scores("tiny", ids))


def test_llama_server_killed_in_mid_request():
    body = E | FOREVER | {"prompt": "a b", "max_tokens": 100_000}
    with (
        servers.pair(models.path("tiny"), "--context-shift") as proxy,
        ThreadPoolExecutor() as pool,
    ):
        plain = pool.submit(proxy.post, "/v1/completions", body)
        with wire.start_post(proxy, "/v1/completions", body | {"stream": True}) as stream:
            wire.read_until(stream, b"data: ")
            wait_until(lambda: proxy.upstream.busy_slots() == 2)
            proxy.upstream.stop()
            rest = wire.read_until(stream, b"\r\n0\r\n\r\n")
        assert b'data: {"error":' in rest and b"[DONE]" not in rest
        assert_error(plain.result(), 502)


def test_a_failure_of_the_scorer_stops_the_generation():
    body = E | FOREVER | {"prompt": [5, 666, 5], "max_tokens": 100_000}
    with (
        servers.llama_server(models.path("tiny"), "--context-shift") as upstream,
        servers.proxy(upstream, "--model", models.path("broken"), verify_model="false") as proxy,
    ):
        for stream in (False, True):
            assert_error(proxy.post("/v1/completions", body | {"stream": stream}), 500, "NaN")
        proxy.upstream.wait_until_idle()


def test_no_child_outlives_a_killed_proxy():
    with servers.scorer_alone(models.path("tiny")) as proxy:
        children = [child.pid for child in psutil.Process(proxy.process.pid).children()]
        proxy.process.kill()
        assert len(children) == 2 and "Warning" not in proxy.log
        wait_until(lambda: not any(map(is_running, children)), 10)


@pytest.mark.parametrize(
    ("size", "reason"), [(30_000_000, "not within the file bounds"), (3, "failed to")]
)
def test_a_truncated_gguf_gives_libllamas_reason(tiny, tmp_path, size, reason):
    file = tmp_path / "cut.gguf"
    file.write_bytes(models.path("tiny").read_bytes()[:size])
    with servers.proxy(tiny.upstream, "--model", file, wait=None) as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 503, "cut.gguf", reason)
        assert_error(proxy.get("/health"), 503, reason)
        assert proxy.complete([5], max_tokens=1)["choices"]
        assert proxy.ask("/detokenize", tokens=[81])["content"] == "a"


def test_a_context_too_large_for_memory_names_the_setting():
    with servers.scorer_alone(
        models.path("smol-Q8_0"), wait=None, scorer_initial_context=2**24
    ) as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 503, "scorer.initial_context", "alloc")


def test_a_scorer_py_in_the_working_directory_shadows_nothing(tmp_path):
    for name in ("scorer.py", "numpy.py"):
        (tmp_path / name).write_text("raise SystemExit(1)")
    with servers.scorer_alone(models.path("tiny"), cwd=tmp_path) as proxy:
        assert proxy.scores("a b")
