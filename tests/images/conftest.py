from contextlib import ExitStack

import pytest

from support import servers, vision


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """For each family, the model and its projector."""
    folder = tmp_path_factory.mktemp("vision")
    return {family: vision.write(folder, family) for family in ("gemma", "qwen", "hybrid")}


@pytest.fixture(scope="package")
def running(files):
    """Starts a family's llama-server, or a proxy on an engine in front of it, on first use."""
    started = {}

    def server(family, engine=None):
        if (family, engine) not in started:
            model, projector = files[family]
            if engine:
                settings = {
                    "scorer_engine": engine,
                    "limits_images": 3,
                    "scorer_image_max_tokens": 16,
                }
                new = servers.proxy(server(family), **settings)
            else:
                new = servers.llama_server(model, "--mmproj", projector, *servers.EXACT)
            started[family, engine] = stack.enter_context(new)
        return started[family, engine]

    with ExitStack() as stack:
        yield server
