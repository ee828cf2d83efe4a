"""Runs llama-server as a child on a private port, for `scoreproxy -- llama-server …`."""

import asyncio
import contextlib
import os
import shlex
import shutil
import socket
from typing import Any

from proxy.config.sources import ConfigError, Value
from proxy.upstream.flags import Flags
from scorer import system
from scorer.options import comma_separated

_STOP_TIMEOUT = 2.0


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

    def settings(self) -> dict[str, Value]:
        """The proxy's settings that follow from llama-server's command line."""
        flags = Flags(self.command[1:], os.environ, with_keys=True)
        keys = flags.last("api-key")
        found = {
            "upstream": self.url + (flags.last("api-prefix") or ""),
            "upstream_flags": shlex.join(self.command[1:]),
            "upstream_api_key": keys and comma_separated(keys)[0],
            "upstream_api_key_file": flags.last("api-key-file"),
        }
        return {name: Value(text, "llama-server's command") for name, text in found.items() if text}

    async def start(self, **options: Any) -> None:
        """`options` are those of `subprocess.Popen`."""
        if not shutil.which(self.command[0]):
            raise ConfigError(f"cannot run {self.command[0]}: no such program, or not executable")
        self._process = await asyncio.create_subprocess_exec(
            *system.ending_with_us(self.command), stdin=asyncio.subprocess.DEVNULL, **options
        )

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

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
