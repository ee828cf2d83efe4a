"""Models by name: `org/repo:QUANT` from a stand-in for the Hub on loopback, and Ollama's names."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from proxy.harness.local import LocalTarget
from scorer import LoadError, Scorer
from scorer.compare.inputs import models, selection
from scorer.opening import hub, names
from support import small_models

pytestmark = pytest.mark.quick

SHARDS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
FILES = ["README.md", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "a-mmproj-F16.gguf", *SHARDS]
COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """Each file holds its own name."""

    def do_GET(self):
        _, is_file, name = self.path.partition("/an-org/repo/resolve/main/")
        listing = {"id": "an-org/repo", "siblings": [{"rfilename": file} for file in FILES]}
        body = (name if is_file else json.dumps(listing)).encode()
        self.send_response(200 if "/an-org/repo" in self.path and self.server.is_up else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_up = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MODEL_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def pull(place, **layers):
    """Stores files as `ollama pull` does."""
    manifest, listed = Path("ollama/manifests", place), []
    manifest.parent.mkdir(parents=True, exist_ok=True)
    Path("ollama/blobs").mkdir(exist_ok=True)
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        Path(f"ollama/blobs/sha256-{digest}").write_bytes(data)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


@pytest.mark.parametrize(
    ("tag", "file"),
    [("F16", "m-F16.gguf"), ("bf16", "m-BF16.gguf"), ("Q8_0", SHARDS[0]), (None, "m-Q4_K_M.gguf")],
)
def test_a_tag_picks_the_file_that_llama_server_would(tag, file):
    assert hub.choose(FILES[::-1], tag, "repo") == file


def test_the_projector_is_the_one_that_llama_server_would_pick():
    files = [
        "mmproj-F16.gguf",
        "mmproj-Q8_0.gguf",
        "Q5_K/mmproj-F32.gguf",
        "other/mmproj-Q4_0.gguf",
    ]
    models = ["m-Q4_K_M.gguf", "m-BF16.gguf", "Q5_K/m-Q5_K-00001-of-00002.gguf"]
    assert [hub.choose_projector(files, model) for model in models] == [files[n] for n in (1, 0, 2)]


def test_a_model_is_downloaded_with_its_shards_and_is_then_found_offline(server, tmp_path):
    snapshot = tmp_path / "cache" / "models--an-org--repo" / "snapshots" / COMMIT
    assert names.find("an-org/repo:q8_0").path == str(snapshot / SHARDS[0])
    assert sorted(path.read_text() for path in snapshot.rglob("*.gguf")) == SHARDS
    projector = names.find("an-org/repo:q8_0").projector()  # only an image downloads it
    assert Path(projector).read_text() == "a-mmproj-F16.gguf"
    with pytest.raises(LoadError, match=r"has no Q4_K; it has .*m-Q4_K_M\.gguf"):
        names.find("an-org/repo:Q4_K")
    server.is_up = False
    assert names.find("hf.co/an-org/repo:Q8_0").path == str(snapshot / SHARDS[0])
    assert names.find("an-org/repo:Q8_0").projector() == projector
    with pytest.raises(LoadError, match=r"an-org/other: No such file, and the Hugging Face Hub"):
        names.find("an-org/other:Q8_0")


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("llama3.2:1b", "registry.ollama.ai/library/llama3.2/1b"),
        ("Llama3.2", "registry.ollama.ai/library/llama3.2/latest"),
        ("someone/tuned:q4", "registry.ollama.ai/someone/tuned/q4"),
        ("hf.co/an-org/repo:q4_k_m", "hf.co/an-org/repo/Q4_K_M"),
    ],
)
def test_an_ollama_name_gives_its_weights(name, place):
    pull(place, template=b"a template", model=b"the weights", projector=b"a projector")
    assert Path(names.find(name).path).read_bytes() == b"the weights"
    assert Path(names.find(name).projector()).read_bytes() == b"a projector"


def test_a_name_that_nobody_holds_says_where_it_was_sought():
    pull("registry.ollama.ai/library/llama3.2/1b", model=b"")
    with pytest.raises(LoadError, match=r"No such file.*did you mean llama3.2:1b.*ollama"):
        names.find("llama3.2:3b")


@pytest.mark.parametrize("path", ["a/b.gguf", "b.gguf", "./a/b", "models/b", "a/b/c/d", "C:\\b"])
def test_a_mistyped_path_is_never_taken_for_a_name(tmp_path, path):
    Path("models").mkdir()
    assert Path(names.find(path).path) == tmp_path / path


def test_the_library_lm_eval_and_compare_take_a_name_with_its_adapter(tmp_path):
    base, lora = (small_models.write(tmp_path) / f"{name}.gguf" for name in ("base", "lora"))
    pull("registry.ollama.ai/library/my/1b", model=base.read_bytes(), adapter=lora.read_bytes())
    (spec,) = models.parse(selection.select(["my:1b"])[0])
    with Scorer(base, lora=lora, lazy=True) as by_path, spec.found().open() as compared:
        assert compared.fingerprint == by_path.fingerprint
        target = LocalTarget("my:1b", None, 1, 0, {})  # it passes the name to the library
        target.close()
        assert target.fingerprint == by_path.fingerprint
