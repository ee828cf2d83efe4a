"""Devices, with a real ggml-rpc-server on loopback as the GPU."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from scorer import LoadError, Scorer, system
from scorer.engine.decoder import BatchToken
from scorer.llama import sizing
from scorer.llama.decoder import LlamaDecoder, Sizes
from scorer.llama.header import GgufHeader
from scorer.llama.model import LlamaModel
from scorer.llama.placement import Layout, kv_bytes_per_cell, layers_that_fit
from scorer.options import ScorerOptions, ScorerSettings
from scorer.worker.local import LocalModel
from scripts import smollm2
from support import devices, models, oracle, servers
from support.replies import E, assert_error
from support.servers import wait_until
from support.texts import random_ids

IDS = random_ids("device", 90)
SCORING = E | {"prompt": IDS, "max_tokens": 0}
# A CPU's RPC server reports all of the machine's memory as free.
REPORTED = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def device():
    with servers.rpc_server() as server:
        yield server


def on(device, name="tiny", **settings):
    return servers.scorer_alone(models.path(name), scorer_rpc=device.endpoint, **settings)


def assert_right(proxy, name="tiny"):
    oracle.assert_close(proxy.scores(IDS), oracle.scores(name, IDS))


@pytest.mark.parametrize("name", devices.FAMILIES)
def test_random_trees_with_a_small_cache_and_a_failed_batch(device, name, tmp_path):
    with on(device, name, env=devices.spy(tmp_path), **devices.CRAMPED) as proxy:
        assert (proxy.status()["gpu_layers"], proxy.status()["devices"]) == (5, ["RPC0"])
        devices.assert_random_trees_are_right(proxy, name)


def test_a_fork_on_a_device_is_cached_and_has_its_alternatives_and_ranks(device):
    with on(device) as proxy:
        assert_right(proxy)
        before, fork = proxy.status()["tokens_decoded"], IDS[:80] + random_ids("fork", 5)
        oracle.assert_close(proxy.scores(fork), oracle.scores("tiny", fork))
        assert proxy.status()["tokens_decoded"] - before <= 5
        for top in (1, 3):
            reply = proxy.complete(IDS[:9], prompt_logprobs=top, max_tokens=0)["choices"][0]
            entries, rows = reply["prompt_logprobs"][1:], oracle.rows("tiny", IDS[:8])
            for token, entry, row in zip(IDS[1:9], entries, rows, strict=True):
                assert [*map(int, entry)] == [token, *np.argsort(-row)[:top]]
                oracle.assert_close([x["logprob"] for x in entry.values()], row[[*map(int, entry)]])


def test_a_nan_on_a_device_fails_its_own_request_only(device):
    with on(device, "broken") as proxy:
        assert_error(proxy.post("/v1/completions", SCORING | {"prompt": [5, 666, 7]}), 500, "NaN")
        assert_right(proxy)


def test_a_call_has_the_same_batches_and_bits_however_slow_its_tokenizer(
    device, tmp_path, monkeypatch
):
    pairs = [(random_ids(n // 3, 4 + n // 3 % 9), random_ids(-n, 1 + n % 2)) for n in range(300)]
    log, apply = tmp_path / "batches", LocalModel.apply
    spy = servers.before_each_decode(tmp_path, f"print(len(batch), file=open({str(log)!r}, 'a'))")
    monkeypatch.setenv(*spy.popitem())

    def run(pause):
        async def slowly(*given):
            await asyncio.sleep(pause)
            return await apply(*given)

        monkeypatch.setattr(LocalModel, "apply", slowly)
        with Scorer(models.path("qwen35"), rpc=device.endpoint, threads=1) as scorer:
            log.write_text("")
            return scorer.score(pairs), log.read_text().split()

    scores, batches = run(0)
    assert len(batches) > 3 and run(1) == (scores, batches)


GB = 10**9


@pytest.mark.parametrize(
    ("free", "host", "given", "expected"),
    [
        (80 * GB, 64 * GB, None, (2048, Sizes(1024, 128, 4096, True))),
        (80 * GB, 2 * GB, None, (2048, Sizes(512, 128, 4096, False))),
        (80 * GB, 64 * GB, 64, (64, Sizes(64, 128, 128, True))),
        (10 * GB, 64 * GB, None, (1024, Sizes(512, 64, 2048, True))),
        (2 * GB, 64 * GB, None, (512, Sizes(512, 8, 1024, True))),
        (1 * GB, 64 * GB, None, None),
    ],
)
def test_batches_and_states_take_half_the_spare_memory(free, host, given, expected, monkeypatch):
    monkeypatch.setattr(Layout, "least_free_bytes", lambda layout: free)
    monkeypatch.setattr(system, "usable_memory", lambda: host)
    options = ScorerOptions.of(str(models.path("qwen35")), ScorerSettings(batch_size=given))
    with closing(LlamaModel(options, GgufHeader.of_model(options), Layout())) as model:
        with closing(LlamaDecoder(model, options, options.settings.least_batch)) as least:
            least.state_size = lambda sequence: 50 * 10**6  # as Qwen3.5-9B's
            assert next(iter(sizing.larger_sizes(least, model, options)), None) == expected


def test_a_model_is_split_over_two_machines(device):
    with servers.rpc_server() as second:
        both = f"{device.endpoint},{second.endpoint}"
        with servers.scorer_alone(models.path("tiny"), scorer_rpc=both) as proxy:
            assert proxy.status()["devices"] == ["RPC0", "RPC1"]
            assert_right(proxy)


def test_beside_llama_server_it_takes_what_is_free_and_says_so(device, tiny):
    room = 4 * 49152 * 512 + 4 * 49152 * 128 + 3_500_000  # logits, the output layer, two others
    settings = {"scorer_rpc": device.endpoint, "scorer_device_margin": REPORTED - room}
    with servers.proxy(tiny.upstream, **settings) as proxy:
        assert proxy.status()["gpu_layers"] == 3
        assert "3 of 5 layers are on RPC0" in proxy.log and "scoreproxy --model" in proxy.log
        assert_right(proxy)
    with servers.proxy(tiny.upstream, **settings | {"scorer_device_margin": REPORTED}) as proxy:
        assert (proxy.status()["gpu_layers"], proxy.status()["devices"]) == (0, [])
        scorer = psutil.Process(proxy.status()["scorer_pid"])
        assert scorer.environ()["CUDA_VISIBLE_DEVICES"] == "-1" and "0 of 5 layers" in proxy.log
        assert_right(proxy)


def test_a_device_with_less_memory_than_it_reports(device):
    process = psutil.Process(device.process.pid)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 495 * 2**20,) * 2)
    with on(device, "smol") as proxy:
        assert 0 < proxy.status()["gpu_layers"] < 31 and "of 31 layers are on RPC0" in proxy.log
        assert_right(proxy, "smol")
    with pytest.raises(LoadError, match=r"lower scorer\.gpu_layers"):
        Scorer(models.path("smol"), rpc=device.endpoint, gpu_layers=-1)


def test_a_sleeping_llama_server_keeps_its_device(device):
    with servers.llama_server(models.path("tiny"), "--sleep-idle-seconds", 1) as upstream:
        wait_until(lambda: upstream.get("/props").json()["is_sleeping"])
        with servers.proxy(upstream, scorer_rpc=device.endpoint) as proxy:
            assert proxy.status()["gpu_layers"] == 0 and "llama-server sleeps" in proxy.log


def test_experts_stay_on_the_cpu_as_llama_servers_do(device):
    room = 4 * 49152 * 512 + 4 * 49152 * 256 + 14_000_000  # too little for the experts
    settings = {"scorer_rpc": device.endpoint, "scorer_device_margin": REPORTED - room}
    # Not against Transformers, which picks another expert where two nearly tie.
    with Scorer(models.path("moe"), threads=1) as scorer:
        on_cpu = [token.logprob for token in scorer.score_tokens(IDS)[1:]]
    for flags, fits in (((), False), (("--cpu-moe",), True)):
        with servers.pair(models.path("moe"), *flags, **settings) as proxy:
            assert (proxy.status()["gpu_layers"] == 5) == fits
            oracle.assert_close(proxy.scores(IDS), on_cpu)


def test_the_device_killed_in_mid_request(device, tiny):
    with servers.proxy(tiny.upstream, scorer_rpc=device.endpoint) as proxy:
        with ThreadPoolExecutor() as pool:
            body = SCORING | {"prompt": random_ids("long", 2000)}
            scoring = pool.submit(proxy.post, "/v1/completions", body)
            wait_until(lambda: proxy.status()["tokens_decoded"])
            device.stop()
            assert_error(scoring.result(), 503, device.endpoint, "scorer.rpc")
        assert proxy.complete("a", max_tokens=1)["choices"]


def test_a_device_that_another_client_holds_is_named(device):
    with socket.create_connection(("127.0.0.1", device.port)):
        with pytest.raises(LoadError, match="one client at a time"):
            Scorer(models.path("tiny"), rpc=device.endpoint)


def test_no_layers_means_no_device_and_an_unknown_one_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        endpoint = f"127.0.0.1:{listener.getsockname()[1]}"
        with Scorer(models.path("tiny"), rpc=endpoint, gpu_layers=0) as scorer:
            assert scorer.score([("a", " b")])
        with Scorer(models.path("tiny"), rpc=endpoint, lazy=True) as scorer:
            assert scorer.tokenize("a")
        with pytest.raises(BlockingIOError):
            listener.accept()
    with pytest.raises(LoadError, match=r"scorer\.device names GPU7"):
        Scorer(models.path("tiny"), device="GPU7")


def test_the_scorer_is_the_first_to_go_when_memory_runs_out(tiny):
    pids = tiny.status()["scorer_pid"], tiny.process.pid, tiny.upstream.process.pid
    scorer, *others = (int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in pids)
    assert scorer == 1000 > max(others)


@pytest.mark.parametrize(
    ("room", "shares", "expected"),
    [([25], [25], 2), ([4], [4], 0), ([0], [0], 0), ([30, 10], [30, 10], 4), ([30, 10], [1, 1], 2)],
)
def test_the_fullest_device_sets_the_limit(room, shares, expected):
    assert layers_that_fit([10, 10, 15, 5], room, shares) == expected


def write_gemma4(path):
    """Gemma 4's traits: wide global heads, fewer of them, and last layers that share their KV."""
    has_window, kv_heads, width = [True, True, False] * 3, [4, 4, 1] * 3, 64
    shape = {"block_count": 9, "context_length": 512, "embedding_length": width}
    shape |= {"feed_forward_length": width, "embedding_length_per_layer_input": 0}
    attention = {"head_count": 4, "head_count_kv": kv_heads, "layer_norm_rms_epsilon": 1e-6}
    attention |= {"sliding_window": 64, "sliding_window_pattern": has_window, "shared_kv_layers": 3}
    attention |= {"key_length": 128, "value_length": 128}
    attention |= {"key_length_swa": 64, "value_length_swa": 64}
    shape |= {f"attention.{key}": value for key, value in attention.items()}
    shape |= {"rope.dimension_count": 128, "rope.dimension_count_swa": 64}
    sizes = {"token_embd": (49152, width), "output_norm": width, "rope_freqs": 64}
    for layer, head in enumerate(64 if window else 128 for window in has_window):
        own = {"attn_q": (4 * head, width), "attn_output": (width, 4 * head)}
        own |= dict.fromkeys(("attn_k", "attn_v"), (kv_heads[layer] * head, width))
        own |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), head)
        own |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (width, width))
        own |= dict.fromkeys(
            ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), width
        )
        sizes |= {f"blk.{layer}.{name}": size for name, size in own.items()}
    metadata = {f"gemma4.{key}": value for key, value in shape.items()}
    tensors = {f"{name}.weight": np.full(size, 0.1, "f4") for name, size in sizes.items()}
    tokenizer = smollm2.tokenizer_metadata(models.smol_folder())
    smollm2.write_gguf(path, metadata | tokenizer, tensors, arch="gemma4")
    return path


@pytest.mark.parametrize("name", ["gemma4", "tiny", "hybrid"])
def test_the_estimate_of_kv_is_what_libllama_keeps(tmp_path, name):
    file = write_gemma4(tmp_path / "g.gguf") if name == "gemma4" else models.path(name)
    options = ScorerOptions.of(str(file), ScorerSettings(threads=1, initial_context=256))
    header, sizes = GgufHeader.of_model(options), []
    with closing(LlamaModel(options, header, Layout())) as model:
        with closing(LlamaDecoder(model, options, 32)) as decoder:
            for start in (0, 16):
                decoder.decode([BatchToken(5, at, (0,), True) for at in range(start, start + 16)])
                decoder.rows()
                sizes.append(decoder.state_size(0))
    estimate = sum(kv_bytes_per_cell(header, options.settings))
    assert estimate == pytest.approx((sizes[1] - sizes[0]) / 16, rel=0.05)
