"""A build with ggml's BLAS backend, which is the default on a Mac."""

import pytest

from support import models, oracle, servers
from support.texts import random_ids

pytestmark = pytest.mark.peers

HOME = models.CACHE / "blas"
BLAS = {"LLAMA_CPP_LIB_PATH": str(HOME / "lib")}
IDS = random_ids("blas", 100)


def scored(name, *flags, env=()):
    assert (HOME / "built").exists(), "the BLAS backend is not built: use scripts/test --peers"
    with servers.scorer_alone(models.path(name), *flags, env=env) as proxy:
        return proxy.scores(IDS), proxy.status()["repeatable"]


def test_scores_repeat_and_have_the_bits_of_a_build_without_it():
    assert scored("narrow-Q8_0", env=BLAS) == (scored("narrow-Q8_0")[0], True)


def test_fast_mode_uses_it():
    scores, _ = scored("tiny", "--fast", env=BLAS)
    assert scores != scored("tiny", "--fast")[0]
    oracle.assert_close(scores, oracle.scores("tiny", IDS))
