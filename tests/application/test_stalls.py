"""No request, client or frozen server holds up the others, or keeps memory."""

import json
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from support import models, servers, wire
from support.replies import FOREVER, E, assert_error, in_parallel
from support.servers import is_running, wait_until
from support.texts import STORY, random_ids

SCORING = E | {"prompt": "a b", "max_tokens": 0}
MARKERS = "<|endoftext|>" * 400_000  # libllama takes minutes over these
WIDE = SCORING | {"prompt": [random_ids(0, 100)] * 256, "logprobs": 32}  # a reply of 20 MB


@pytest.fixture(scope="module")
def impatient():
    seconds = {"client": 1, "health": 0.5, "upstream": 1.5}
    settings = {f"limits_{name}_timeout": value for name, value in seconds.items()}
    with servers.pair(models.path("tiny"), **settings) as proxy:
        yield proxy


def busy_workers(proxy):
    """Those of the pool that are using a core."""
    found = []
    for process in psutil.Process(proxy.process.pid).children():
        with suppress(psutil.Error):
            is_worker = "--multiprocessing-fork" in process.cmdline()
            found += [process] * (is_worker and process.status() == psutil.STATUS_RUNNING)
    return found


def megabytes(proxy):
    return psutil.Process(proxy.process.pid).memory_info().rss / 1e6


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def with_ids(count, **fields):
    rest = json.dumps(E | {"max_tokens": 0} | fields).encode()
    return b'{"prompt":[%b12345],%b' % (b"12345," * (count - 1), rest[1:])


def test_long_texts_hold_up_no_short_one_and_end_with_their_clients(tiny):
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(wire.start_post(tiny, "/tokenize", {"prompt": MARKERS}))
        wait_until(lambda: sum(w.cpu_times().user > 1.8 for w in busy_workers(tiny)) == 2)
        stuck = busy_workers(tiny)
        assert tiny.scores("a b") and len(tiny.tokenize(STORY * 300)) > 30_000
        assert len(stuck) == 2 and all(is_running(worker.pid) for worker in stuck)
    wait_until(lambda: not any(is_running(worker.pid) for worker in stuck), 10)
    wait_until(lambda: not busy_workers(tiny), 10)


def test_truncated_markers_are_scored(tiny):
    replies = in_parallel(lambda _: tiny.echo(MARKERS, truncate_prompt_tokens=20), range(4))
    assert replies == [tiny.echo("<|endoftext|>" * 20)] * 4


def test_a_small_item_that_stands_for_a_huge_one_is_refused(tiny):
    before = tiny.status()["tokens_requested"]
    for digits, cause in ((5000, "maximum context length"), (1500, "limits.queued_tokens")):
        items = [{"context": "7" * digits, "continuations": ["a"] * 16384}]
        assert_error(tiny.post("/scoreproxy/score", {"items": items}), 400, cause)
    assert tiny.status()["tokens_requested"] == before


def test_a_small_item_that_takes_long_gets_the_same_scores_from_a_worker(tmp_path):
    # Without spaces, the whole context is tokenized again for each continuation.
    context, endings = STORY.replace(" ", ""), [f" {n}" for n in range(10)]
    for name in ("scorer.py", "proxy.py", "pickle.py", "numpy.py"):  # none may be imported
        (tmp_path / name).write_text("raise SystemExit(1)")
    with servers.scorer_alone(models.path("tiny"), cwd=tmp_path) as proxy:
        children = psutil.Process(proxy.process.pid).children
        expected, before = proxy.score(context, endings), len(children())
        assert proxy.score(context, endings * 40) == expected * 40
        started = [child.pid for child in children()]
        assert before == 2 < len(started)
        proxy.process.kill()
        wait_until(lambda: not any(map(is_running, started)), 10)


def test_others_go_on_while_85_mb_of_ids_are_read(tiny):
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(tiny.post, "/v1/completions", data=with_ids(14_200_000))
        reader = wait_until(lambda: busy_workers(tiny))[0]
        with frozen(reader):
            assert tiny.get("/v1/models").ok and tiny.scores("a b") and not refused.done()
        assert_error(refused.result(), 400, "maximum context length", "14200000")


def test_a_large_body_is_dropped_with_its_client_and_its_worker_may_die(tiny):
    body = with_ids(3_000_000)
    head = f"POST /v1/completions HTTP/1.1\nHost: localhost\nContent-Length: {len(body)}"
    with wire.connect(tiny, head, body):
        reader = wait_until(lambda: busy_workers(tiny))[0]
        reader.suspend()
    wait_until(lambda: not is_running(reader.pid), 10)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(tiny.post, "/v1/completions", data=body)
        wait_until(lambda: busy_workers(tiny))[0].kill()
        assert_error(reply.result(), 503, "large request")


def test_a_large_body_means_what_a_small_one_does(spm):
    ids, bulk = random_ids("large", 30), {"user": "," * 60_000}
    items = [{"context": ids, "continuations": [ids[:2], "a"]}]
    greedy = {"max_tokens": 2, "temperature": 0, "cache_prompt": False}
    for path, body, more, part in [
        ("/v1/completions", SCORING | {"prompt": [ids, "a"], "echo": 1}, bulk, "choices"),
        ("/v1/completions", greedy | {"prompt": ids}, bulk, "usage"),  # passed on, with BOS
        ("/v1/completions", greedy | {"prompt": "a\ud83e", "logprobs": 0.0}, bulk, "usage"),
        ("/scoreproxy/score", {"items": items}, {"model": bulk["user"]}, "results"),
        ("/detokenize", {"tokens": ids}, bulk, "prompt"),
    ]:
        assert spm.ask(path, **body, **more)[part] == spm.ask(path, **body)[part]
    assert_error(spm.post("/v1/completions", SCORING | bulk | {"n": "x"}), 400, "n: ")
    assert_error(spm.post("/v1/completions", SCORING | bulk | {"prompt": [2**40]}), 400, "vocab")


def test_a_long_reply_is_whole_and_in_order(tiny):
    prompts = [random_ids(n % 7, 100) for n in range(70)]
    response = tiny.post("/v1/completions", WIDE | {"prompt": prompts})
    reply = response.json()
    assert len(response.content) == int(response.headers["Content-Length"]) > 2**20
    expected = [tiny.echo(ids, logprobs=32) for ids in prompts[:7]]
    assert [choice["logprobs"] for choice in reply["choices"]] == expected * 10
    assert reply["usage"]["prompt_tokens"] == 7000


def test_a_whole_book_is_tokenized_and_back(tiny):
    book = (STORY + "\n") * 5200  # as long as War and Peace
    ids = tiny.tokenize(book)
    assert ids == tiny.tokenize(STORY + "\n") * 5200
    assert tiny.ask("/detokenize", tokens=ids)["prompt"] == book


def test_refused_bodies_are_freed_without_the_garbage_collector(tmp_path):
    env = servers.preloaded(tmp_path, "import gc\ngc.disable()\ngc.collect = int")
    with servers.scorer_alone(models.path("tiny"), env=env) as proxy:
        before = megabytes(proxy)
        for fields in [{"logprobs": 300}, {"n": "x"}, {}, {"prompt": [-1]}]:
            body = SCORING | {"prompt": "a " * 6_000_000, "user": "b" * 12_000_000} | fields
            assert_error(proxy.post("/v1/completions", body), 400)
        wait_until(lambda: megabytes(proxy) < before + 10, 10)


def test_stalled_clients_are_dropped_and_their_memory_freed(impatient):
    before, head = megabytes(impatient), "HTTP/1.1\nHost: localhost\nContent-Length: 50000000"
    with ExitStack() as stack:
        stalled = [
            wire.start_post(impatient, "/v1/completions", WIDE),
            wire.start_post(impatient, "/v1/completions", WIDE | {"stream": True}),
            wire.connect(impatient, f"POST /v1/completions {head}", b" " * 25_000_000),
            wire.connect(impatient, f"POST /v1/embeddings {head}", b" "),
            socket.create_connection(("127.0.0.1", impatient.port)),
        ]
        for connection in map(stack.enter_context, stalled):
            wait_until(lambda connection=connection: not wire.is_connected(connection))
        wait_until(lambda: megabytes(impatient) < before + 20, 10)
    assert "limits.client_timeout" in impatient.log and "Traceback" not in impatient.log


def test_a_slow_client_is_not_dropped(impatient):
    def trickle():
        for part in (b'{"prompt"', b":", b'"a', b" b", b'"', b"}"):
            yield time.sleep(0.4) or part

    assert impatient.post("/tokenize", data=trickle()).json()["count"] == 2


def test_a_frozen_llama_server_is_reported_but_generation_has_no_time_limit(impatient):
    with ThreadPoolExecutor() as pool:
        with frozen(impatient.upstream.process):
            passing = pool.submit(impatient.complete, "a", max_tokens=1)
            assert_error(impatient.get("/health"), 504, "limits.health_timeout")
            assert impatient.status()["scorer_pid"] and impatient.get("/scoreproxy/metrics").ok
            assert_error(impatient.post("/v1/completions", SCORING), 504, "limits.upstream_timeout")
        assert passing.result()["choices"] and impatient.get("/health").ok

    ours = FOREVER | {"prompt": "a", "max_tokens": 10_000, "logprobs": 0, "stream": True}
    with wire.start_post(impatient, "/v1/completions", ours) as stream:
        wire.read_until(stream, b"data: ")
        with frozen(impatient.upstream.process):
            time.sleep(2)
            early = stream.recv(2**24) if select.select([stream], [], [], 0)[0] else b""
        assert b'"error"' not in early and b'"choices"' in wire.read_until(stream, b'"choices"')
