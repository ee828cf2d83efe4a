import gc
import os

import pytest
from hypothesis import settings

from support import models, servers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The workers share the cores, and a team of threads stalls while one of them waits for its core.
os.environ |= dict.fromkeys(("SCOREPROXY_SCORER_THREADS", "OMP_NUM_THREADS"), "1")


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all that PyTorch and lm-eval have imported


def _shared(name, *flags):
    @pytest.fixture(scope="session", name=name)
    def fixture():
        with servers.pair(models.path(name), *flags) as proxy:
            yield proxy

    return fixture


# Each is a proxy in front of a real llama-server, which is its `upstream`.
tiny = _shared("tiny")  # random weights, byte-level BPE, no BOS
spm = _shared("spm")  # random weights, SentencePiece, asks for BOS
thinker = _shared("thinker")  # `tiny` with a template that has reasoning and tools
smol = _shared("smol")  # SmolLM2-135M in F32
