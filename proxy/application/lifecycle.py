"""Listens, serves until told to stop, lets requests finish, and ends all child processes."""

import asyncio
import contextlib
import logging
import signal
import sys

from aiohttp import web

from proxy.application.app import Application
from proxy.application.startup import start_up
from proxy.config.settings import Settings
from proxy.config.sources import ConfigError
from proxy.routes.state import ProxyState
from proxy.upstream.client import MAX_HEADER_LINE
from proxy.upstream.launcher import Launcher
from scorer import system
from scorer.addresses import Address

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 6.0  # leaves time to stop the children within Docker's ten seconds
_BACKLOG = 1024
_OPEN_FILES = 10240  # each relayed request holds two sockets; macOS allows 256 by default


async def serve(settings: Settings, launcher: Launcher | None) -> int:
    """Returns the exit status."""
    system.allow_open_files(_OPEN_FILES)
    # While another thread holds the GIL, the loop waits this long for it after each system call.
    sys.setswitchinterval(0.0005)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))

    async with contextlib.AsyncExitStack() as stack:
        if launcher:
            await launcher.start()
            stack.push_async_callback(launcher.stop)
        state = ProxyState(settings)
        stack.push_async_callback(state.close)
        application = Application(state)
        runner = web.AppRunner(
            application.app,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,  # a hang-up cancels the handler, and so its work
            max_line_size=MAX_HEADER_LINE,
            max_field_size=MAX_HEADER_LINE,
            shutdown_timeout=0.5,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server
        stack.callback(asyncio.create_task(application.stalls.run(runner.server)).cancel)
        site, address = await _listen(runner, settings.listen)
        log.info("listening on %s", address)
        system.notify_systemd("READY=1")
        starting = asyncio.create_task(start_up(state, address, bool(launcher)))
        stack.callback(starting.cancel)
        starting.add_done_callback(lambda task: stop.set() if _has_failed(task) else None)

        status = await _until_stopped(stop, launcher)
        if _has_failed(starting):
            starting.result()
        system.notify_systemd("STOPPING=1")
        await site.stop()
        if application.in_flight:
            await asyncio.wait(application.in_flight, timeout=_DRAIN_SECONDS)
    return status


def _has_failed(task: asyncio.Task[None]) -> bool:
    return task.done() and not task.cancelled() and isinstance(task.exception(), ConfigError)


async def _listen(runner: web.AppRunner, address: Address) -> tuple[web.BaseSite, Address]:
    site = (
        web.UnixSite(runner, address.socket, backlog=_BACKLOG)
        if address.socket
        else web.TCPSite(runner, address.url.host, address.url.port, backlog=_BACKLOG)
    )
    try:
        await site.start()
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error.strerror}; see --listen") from None
    return site, address if address.socket else Address(
        address.url.with_port(runner.addresses[0][1])
    )


async def _until_stopped(stop: asyncio.Event, launcher: Launcher | None) -> int:
    if launcher is None:
        await stop.wait()
        return 0
    stopping, exiting = (
        asyncio.create_task(stop.wait()),
        asyncio.create_task(launcher.exit_status()),
    )
    await asyncio.wait([stopping, exiting], return_when=asyncio.FIRST_COMPLETED)
    if stop.is_set():
        return 0
    log.error("llama-server exited with status %d", exiting.result())
    return exiting.result()
