"""Real llama-servers and real proxies, as processes on loopback."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import requests

from scorer.library.loop import BackgroundLoop

SCOREPROXY = str(Path(sys.executable).with_name("scoreproxy"))
# Flash attention on a CPU rounds to 16 bits, and differently in each batch. An F32 cache without it
# leaves only our own part to test.
EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")


def llama_server_program():
    program = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    assert program, "no llama-server: set LLAMA_SERVER, or use scripts/test"
    return program


def preloaded(folder, code, module=None):
    """Variables under which each Python process runs this code first, or only that module's."""
    if module:
        code = f"import sys\nif {module!r} in sys.orig_argv:\n{textwrap.indent(code, '    ')}"
    (Path(folder) / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}


def before_each_decode(folder, statement):
    code = (
        "import os, signal\n"
        "from scorer.llama.decoder import LlamaDecoder\n"
        "def decode(self, batch, real=LlamaDecoder.decode):\n"
        f"    {statement}\n"
        "    return real(self, batch)\n"
        "LlamaDecoder.decode = decode\n"
    )
    return preloaded(folder, code, "scorer.worker.scoring")


def drafting(model):
    """llama-server's flags for speculative decoding."""
    kind = ("--spec-type", "draft-simple", "--spec-draft-p-min", 0)
    return "-md", model, *kind, "-td", 1, "-tbd", 1


def free_port():
    """A port stays unbound until its server starts, so each pytest worker keeps to its own."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port // 2 % workers == worker % workers:  # Linux hands out odd ports only
            return port


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    def __init__(self, command, port, env=(), cwd=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {}
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | dict(env),
            cwd=cwd,
            stdout=self._log,
            stderr=self._log,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def stop(self):
        """Ends the process, and whatever it started."""
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        self.process.wait()

    def wait_for(self, path="/health", statuses=(200,)):
        def answers():
            assert self.process.poll() is None, self.log[-3000:]
            with suppress(requests.ConnectionError):
                return self.get(path).status_code in statuses

        try:
            wait_until(answers)
        except BaseException as error:
            error.add_note(self.log[-3000:])
            self.stop()
            raise
        return self

    def get(self, path, **options):
        return requests.get(self.url + path, **{"headers": self.headers, "timeout": 200} | options)

    def post(self, path, body=None, **options):
        defaults = {"headers": self.headers, "timeout": 900, "json": body}
        return requests.post(self.url + path, **defaults | options)

    def ask(self, path, **body):
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt, **fields):
        return self.ask("/v1/completions", prompt=prompt, **fields)

    def echo(self, prompt, **fields):
        """The four arrays of a scored prompt."""
        fields = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 0} | fields
        return self.complete(prompt, **fields)["choices"][0]["logprobs"]

    def scores(self, prompt, **fields):
        return [x for x in self.echo(prompt, **fields)["token_logprobs"] if x is not None]

    def score(self, context, continuations, **fields):
        item = {"context": context, "continuations": continuations}
        item |= {name: fields.pop(name) for name in ("suffix", "input_extra") if name in fields}
        return self.ask("/scoreproxy/score", items=[item], **fields)["results"][0]

    def tokenize(self, text):
        return self.ask("/tokenize", prompt=text, add_special_tokens=False)["tokens"]

    def status(self):
        return self.get("/scoreproxy/status").json()

    def metric(self, name):
        lines = (line.split() for line in self.get("/scoreproxy/metrics").text.splitlines())
        return next(float(words[1]) for words in lines if words[0] == f"scoreproxy_{name}")

    def wait_until_idle(self):
        # llama-server looks for a hang-up after a second without results, and /slots is a result.
        wait_until(lambda: time.sleep(1.3) or not self.busy_slots(), 20)

    def busy_slots(self):
        return sum(slot["is_processing"] for slot in self.get("/slots").json())


def llama_server(model, *flags, port=None, health="/health", threads=1, **options):
    # One thread by default: OpenMP teams of two processes stall each other on a small machine.
    port = port or free_port()
    command = [llama_server_program(), "--port", port, "-c", 2048, "-t", threads]
    command += ["-m", model] if model else []
    server = Server([*command, *flags], port, **options)
    return server.wait_for(health, (200, 401)) if health else server


def proxy(upstream, *flags, wait="/health", env=(), cwd=None, **settings):
    """Settings are given by the names of their variables, such as scorer_cache_size."""
    port = free_port()
    command = [SCOREPROXY, "--listen", f":{port}", *flags]
    command += ["--upstream", getattr(upstream, "url", upstream)] if upstream else []
    variables = {f"SCOREPROXY_{name.upper()}": str(value) for name, value in settings.items()}
    server = Server(command, port, variables | dict(env), cwd)
    server.upstream = upstream
    return server.wait_for(wait) if wait else server.wait_for("/scoreproxy", range(600))


@contextmanager
def tunnel(server, refuses=lambda request: False):
    """A port that leads to a server whose process cannot be seen, as a container's does."""

    async def pump(reader, writer, refuse=None):
        with suppress(OSError), closing(writer):
            while data := await reader.read(2**16):
                if refuse and refuses(data):
                    refuse(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\n")
                    break
                writer.write(data)

    async def connect(reader, writer):
        # Python 3.11 logs an error for a connection's handler that ends cancelled.
        with suppress(OSError, asyncio.CancelledError), closing(writer):
            theirs = await asyncio.open_connection("127.0.0.1", server.port)
            await asyncio.gather(pump(reader, theirs[1], writer.write), pump(theirs[0], writer))

    async def close():
        listener.close()

    loop = BackgroundLoop(close)
    listener = loop.run(asyncio.start_server(connect, "127.0.0.1", port := free_port()))
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        loop.close()


@contextmanager
def unseen_pair(model, /, *flags, **settings):
    """As `pair`, but the proxy cannot see its llama-server's process."""
    with llama_server(model, *flags) as upstream, tunnel(upstream) as url:
        with proxy(url, **settings) as server:
            server.upstream = upstream
            yield server


@contextmanager
def remote_server(model, /, *flags, **options):
    """A llama-server whose file and process are out of reach. Its `remote_url` leads to it."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, Path(model).name)
        link.symlink_to(model)
        server = llama_server(link, *flags, **options)
    with server, tunnel(server) as server.remote_url:
        yield server


@contextmanager
def remote_pair(model, /, *flags, **settings):
    """As `pair`, but the proxy can only use llama-server's HTTP API."""
    with remote_server(model, *flags) as upstream, proxy(upstream.remote_url, **settings) as server:
        server.upstream = upstream
        yield server


@contextmanager
def rpc_server():
    """llama.cpp's RPC backend, which to libllama is a GPU with memory of its own."""
    program = os.environ.get("GGML_RPC_SERVER") or shutil.which("ggml-rpc-server")
    assert program, "no ggml-rpc-server: set GGML_RPC_SERVER, or use scripts/test"
    port = free_port()
    with Server([program, "--host", "127.0.0.1", "--port", port], port) as server:
        server.endpoint = f"127.0.0.1:{port}"
        wait_until(psutil.Process(server.process.pid).net_connections)
        yield server


def launched(model, *flags, **options):
    """A proxy that starts its own llama-server."""
    command = [llama_server_program(), "-m", model, "-c", 2048, "-t", 1]
    return proxy(None, "--", *command, *flags, **options)


def scorer_alone(model, *flags, **settings):
    return proxy(None, "--model", model, *flags, **settings)


@contextmanager
def pair(model, /, *flags, **settings):
    """A proxy in front of a llama-server with these flags, which is its `upstream`."""
    with ExitStack() as stack:
        upstream = stack.enter_context(llama_server(model, *flags))
        yield stack.enter_context(proxy(upstream, **settings))
