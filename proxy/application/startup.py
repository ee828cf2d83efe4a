"""Readies the scorer as soon as llama-server answers, and tells the user how things stand."""

import asyncio
import logging
import sys

from proxy.config.sources import ConfigError
from proxy.http.errors import FAILURES, ApiError, UpstreamError
from proxy.routes.state import ProxyState
from proxy.upstream.client import Caller
from scorer.addresses import Address

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


async def start_up(state: ProxyState, address: Address, is_launched: bool) -> None:
    needs_key = await _wait_for_upstream(state, is_launched)
    if not (needs_key or address.is_local):
        cure = "start llama-server with --api-key" if state.upstream else "set api_key"
        log.warning("listening beyond loopback with no API key, so anyone can use it; %s", cure)
    try:
        if needs_key and state.upstream:  # a 401 alone does not prove that the address is right
            await state.guard.admit(state.own_caller)
        await state.catalog.prepare(state.own_caller)
    except FAILURES as error:
        if isinstance(error, UpstreamError) and error.status == 401:
            log.warning(
                "llama-server refuses scoreproxy's own checks, so the scorer loads with the first "
                "request and /health is 503 until then; set SCOREPROXY_UPSTREAM_API_KEY"
            )
        else:
            log.error("scoring is not available: %s", error)
        return
    if served := state.catalog.served.get(None):
        shown = served.model.describe()
        log.info("ready to score %s, engine: %s", shown.path, shown.engine)
    if sys.stderr.isatty():
        print(_banner(state, address), file=sys.stderr)


async def _wait_for_upstream(state: ProxyState, is_launched: bool) -> bool:
    """Returns whether clients need a key."""
    announced = None
    while True:
        try:
            await state.guard.admit(Caller())
            return False
        except ApiError as error:
            if error.status == 508:
                raise ConfigError(error.payload()["error"]["message"]) from None
            refused = error.status in (401, 403)
            if refused or (isinstance(error, UpstreamError) and error.status != 503):
                return refused
            is_starting = is_launched or error.status == 503
            reason = f" at {state.settings.upstream}" if is_starting else f": {error}"
            if reason != announced:
                log.info("waiting for llama-server%s", announced := reason)
        await asyncio.sleep(_POLL_SECONDS)


def _banner(state: ProxyState, address: Address) -> str:
    served = state.catalog.served.get(None)
    shown = served.model.describe() if served else None
    lines = [
        f"model    {shown.path if shown else 'chosen by each request (router)'}",
        f"engine   {shown.engine if shown else state.settings.scorer.engine}",
        f"address  {address}",
    ]
    if not address.socket:
        everywhere = address.url.host in ("0.0.0.0", "::")
        base = str(address.url.with_host("127.0.0.1") if everywhere else address.url).rstrip("/")
        base += "" if served else "/scoreproxy/models/NAME"
        arguments = f"base_url={base}/v1/completions"
        if state.guard.known_to_refuse:
            arguments += ",auth_token=$OPENAI_API_KEY"
        lines += [
            f"page     {base}/scoreproxy/",
            "",
            "lm_eval --model local-completions --tasks hellaswag --batch_size 16 \\",
            f"  --model_args {arguments}",
        ]
    return "\n".join(["", *(f"  {line}".rstrip() for line in lines), ""])
