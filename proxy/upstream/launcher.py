"""Runs llama-server as a child on a private port, for `scoreproxy -- llama-server …`."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import sys

from proxy.config.sources import ConfigError, Value

_STOP_TIMEOUT = 2.0
_PR_SET_PDEATHSIG = 1


class Launcher:
    def __init__(self, command: list[str]) -> None:
        if taken := {"--host", "--port"} & {word.partition("=")[0] for word in command}:
            raise ConfigError(
                f"leave {taken.pop()} out of llama-server's command: it gets a private port, "
                "and clients connect to scoreproxy's --listen"
            )
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.command = [*command, "--host", "127.0.0.1", "--port", str(port)]

    def _option(self, flag: str, variable: str) -> str | None:
        pairs = zip(self.command, self.command[1:], strict=False)
        return next((value for word, value in pairs if word == flag), os.environ.get(variable))

    def settings(self) -> dict[str, Value]:
        """What the command says about how to reach the server."""
        prefix = self._option("--api-prefix", "LLAMA_ARG_API_PREFIX") or ""
        keys = self._option("--api-key", "LLAMA_API_KEY")
        found = {
            "upstream": self.url + prefix,
            "upstream_api_key": keys and keys.split(",")[0],
            "upstream_api_key_file": self._option("--api-key-file", "LLAMA_ARG_API_KEY_FILE"),
        }
        return {name: Value(text, "llama-server's command") for name, text in found.items() if text}

    async def start(self) -> None:
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self.command, stdin=asyncio.subprocess.DEVNULL, preexec_fn=end_with_parent
            )
        except OSError as error:
            raise ConfigError(f"cannot run {self.command[0]}: {error.strerror}") from None

    async def exit_status(self) -> int:
        status = await self._process.wait()
        return 128 - status if status < 0 else status  # a signal, as a shell reports it

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.terminate()
            try:
                await asyncio.wait_for(self._process.wait(), _STOP_TIMEOUT)
            except TimeoutError:
                self._process.kill()
        await self._process.wait()


def end_with_parent() -> None:
    """Covers a proxy that is killed outright. Only Linux offers it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
