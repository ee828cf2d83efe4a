"""What is kept between starts, and files that change."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scorer import LoadError, Scorer
from support import models, servers
from support.replies import E, assert_error
from support.servers import wait_until
from support.texts import random_ids


def overwrite(file, name):
    """In place and with the old times, as `rsync --inplace --times` may."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.write(models.path(name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def start(file, cache, **variables):
    """The fingerprint, and whether the file was hashed and its repeatability checked."""
    with servers.scorer_alone(file, env={"XDG_CACHE_HOME": str(cache)} | variables) as proxy:
        assert proxy.status()["repeatable"] is True
        fingerprint = proxy.ask("/scoreproxy/score", items=[])["system_fingerprint"]
        return fingerprint, "hashing" in proxy.log, "checking whether scores repeat" in proxy.log


def test_a_second_start_skips_the_slow_steps_unless_something_changed(tmp_path):
    file, cache = shutil.copy(models.path("tiny"), tmp_path / "model.gguf"), tmp_path / "cache"
    time.sleep(2.1)  # a file that was only just written is never remembered
    fingerprint, *steps = start(file, cache)
    assert steps == [True, True]
    assert start(file, cache) == (fingerprint, False, False)
    assert start(file, cache, SCOREPROXY_SCORER_THREADS="2") == (fingerprint, False, True)

    for kept in (cache / "scoreproxy").glob("*/*"):
        kept.write_text("f" + kept.read_text())
    assert start(file, cache) == (fingerprint, True, True)
    assert start(file, cache=file) == (fingerprint, True, True)  # no folder can be made there

    overwrite(file, "other")
    changed, *steps = start(file, cache)
    assert changed != fingerprint and steps == [True, True]


def test_the_load_timeout_is_named():
    with pytest.raises(LoadError, match=r"longer than scorer\.load_timeout"):
        Scorer(models.path("tiny"), load_timeout=0.01)


def test_a_file_written_to_in_mid_request_is_an_error(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    body = E | {"prompt": [random_ids(n, 900) for n in range(4)], "max_tokens": 0}
    with servers.pair(file) as proxy, ThreadPoolExecutor() as pool:
        scoring = pool.submit(proxy.post, "/v1/completions", body)
        wait_until(lambda: proxy.status()["tokens_decoded"])
        overwrite(file, "other")
        assert_error(scoring.result(), 503, "model.gguf was changed")


def test_the_library_tells_a_write_from_a_replacement(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    with Scorer(file, cache_size=0) as scorer:
        before = scorer.score([("a", " b")])
        shutil.copy(models.path("other"), tmp_path / "new").replace(file)
        assert scorer.score([("a", " b")]) == before
    with Scorer(file) as scorer:
        overwrite(file, "tiny")  # it is "other" by now
        with pytest.raises(LoadError, match="was changed while it was loaded"):
            scorer.score([("a", " b")])


def touch_metadata(file, step):
    os.chmod(file, 0o600 + step % 2)
    os.link(file, f"{file}.{step}")


def test_chmod_and_ln_change_nothing_in_the_library(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    with Scorer(file, cache_size=0) as scorer:
        before = scorer.score([("a", " b")]), scorer.fingerprint
        touch_metadata(file, 0)
        assert (scorer.score([("a", " b")]), scorer.fingerprint) == before
        scorer.unload()
        touch_metadata(file, 1)
        assert (scorer.score([("a", " b")]), scorer.fingerprint) == before


def test_chmod_and_ln_in_mid_request_change_nothing_in_the_proxy(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    ids = random_ids(0, 2000)
    with servers.pair(file) as proxy, ThreadPoolExecutor() as pool:
        pid, scoring = proxy.status()["scorer_pid"], pool.submit(proxy.scores, ids)
        wait_until(lambda: proxy.status()["tokens_decoded"])
        touch_metadata(file, 0)
        assert scoring.result() == proxy.scores(ids) and proxy.status()["scorer_pid"] == pid
