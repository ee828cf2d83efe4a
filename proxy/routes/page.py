"""The page at /scoreproxy/, served as one document."""

import base64
import functools
import hashlib
from importlib.resources import files

from aiohttp import web

from proxy.http.errors import ApiError
from proxy.routes.exchange import Exchange
from proxy.routes.monitoring import admit_observer


@functools.cache
def _document() -> tuple[str, str]:
    """Returns the HTML with its script and style inlined, and a policy that allows no others."""
    folder = files("proxy") / "page"
    html = (folder / "index.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, name in (("style", "page.css"), ("script", "page.js")):
        source = (folder / name).read_text(encoding="utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy


async def page(exchange: Exchange) -> web.Response:
    status = 200
    try:
        await admit_observer(exchange)
    except ApiError as error:
        # A browser cannot send an API key when it opens a page. The page holds no data, so it is
        # served anyway. It then asks for the key, or says that llama-server is down.
        if error.status not in (401, 502, 503, 504):
            raise
        status = error.status
    html, policy = _document()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}
    return web.Response(status=status, text=html, content_type="text/html", headers=headers)


async def to_page(exchange: Exchange) -> web.Response:
    return web.Response(status=308, headers={"Location": "scoreproxy/"})
