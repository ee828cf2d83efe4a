"""One request on its way through the proxy: its body, its admission, and its way upstream."""

import re
from collections.abc import Container
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from urllib.parse import quote, unquote

from aiohttp import web
from multidict import CIMultiDict

from proxy.http import bodies
from proxy.http.bodies import Body, Raw, Schema
from proxy.http.errors import FAILURES, ApiError
from proxy.http.schemas import ModelRequest, WithFiles
from proxy.models.binding import Binding
from proxy.routes.state import ProxyState
from proxy.upstream import passthrough
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.contents import Content
from scorer.server.props import Props
from scorer.text.fim import Infill

_MODEL_PREFIX = "/scoreproxy/models/"
_FIM_HEADER = "X-Scoreproxy-Fim"
_LOGPROBS_HEADER = "X-Scoreproxy-Logprobs"


class Exchange:
    def __init__(self, request: web.Request, state: ProxyState) -> None:
        self.request = request
        self.state = state
        self.reply_headers: CIMultiDict[str] = CIMultiDict()  # for a reply of our own
        self.held = ExitStack()  # closed when the request ends
        self.binding: Binding | None = None
        self.has_failed = False
        self.pinned_model: str | None = None
        self._raw_path = request.rel_url.raw_path
        if self._raw_path.startswith(_MODEL_PREFIX):
            name, _, rest = self._raw_path.removeprefix(_MODEL_PREFIX).partition("/")
            self.pinned_model, self._raw_path = unquote(name), "/" + rest
        self.path = unquote(self._raw_path)
        self._limits = state.settings.limits
        self._raw: Raw | None = None
        self._body: Body | None = None
        self._props: Props | None = None

    def redirect(self, path: str, model: str | None = None) -> None:
        """Treats this as a request to another path, about this model."""
        self.path = self._raw_path = path
        self.pinned_model = self.pinned_model or model

    @cached_property
    def caller(self) -> Caller:
        return Caller.client(self.request.headers)

    @property
    def upstream(self) -> Upstream:
        if self.state.upstream is None:
            raise ApiError(
                501,
                "this request needs llama-server, and scoreproxy runs without an upstream; alone "
                "it scores prompts, with max_tokens 0, or 1 and no sampling field but temperature",
            )
        return self.state.upstream

    async def _received(self) -> Raw:
        if self._raw is None:
            self._raw = await self.state.receiver.receive(self.request, self.held)
        return self._raw

    async def body(self) -> Body:
        if self._body is None:
            raw = await self._received()
            self._body = await bodies.parse(raw, self._limits, self.state.workers)
        return self._body

    async def routing_fields(self, pattern: re.Pattern[bytes]) -> bodies.Json:
        """The body's fields. A large body in which `pattern` is not found is not parsed."""
        may_be_ours = await bodies.may_hold(await self._received(), pattern)
        return (await self.body()).fields if may_be_ours else {}

    async def drop_cut_characters(self) -> None:
        """Only for requests that generate. A text that is scored must stay as it was sent."""
        self._body = await bodies.without_cut_characters(await self.body(), self._limits)

    async def replace_fields(self, fields: bodies.Json) -> bodies.Json:
        """From now on, the request is treated as if it had come with these fields."""
        body = await self.body()
        self._body = body._replace(raw=await body.compute(bodies.dump, fields), fields=fields)
        return fields

    def mark_gaps(self, contents: list[Content]) -> None:
        if any(content["logprob"] is None for content in contents):
            self.reply_headers[_LOGPROBS_HEADER] = "incomplete"

    async def admit(self) -> Props:
        """Raises llama-server's own refusal if it would refuse this client."""
        if self._props is None:
            props, cors = await self.state.guard.admit(self.caller)
            self.reply_headers.update(cors)
            self._props = props or await self.state.catalog.props(self.caller)
        return self._props

    def reuse_admission(self) -> None:
        """Skips the call to /props if this client was just admitted. Not for scoring requests.

        llama-server's keys and origins are fixed when it starts. So its answer holds for as long
        as we can see that the same process runs.
        """
        recalled, served = self.state.guard.recall(self.caller), self.state.catalog.served.get(None)
        is_seen = served and served.mirror.process
        if recalled and recalled.props and served and is_seen and served.is_run(recalled.props):
            self._props = recalled.props
            self.reply_headers.update(recalled.cors)

    async def parse(self, schema: type[Schema]) -> Schema:
        await self.admit()
        return await bodies.validate(schema, await self.body(), self._limits.json_depth)

    async def model_caller(self, request: ModelRequest) -> Caller:
        """The caller for requests about the model, which on a router must be named."""
        if not (await self.admit()).is_router:
            return self.caller
        query = self.request.query
        name = self.pinned_model or request.model or query.get("model")
        if not name:
            raise ApiError(
                400,
                "llama-server is a router, and this request names no model: set `model`, or "
                f"use the base URL {_MODEL_PREFIX}NAME/",
                "model",
            )
        autoload = {"autoload": query["autoload"]} if "autoload" in query else {}
        return replace(self.caller, model=name, query=autoload)

    async def bind(self, request: ModelRequest) -> Binding:
        """Binds this request to the model that llama-server serves at this moment."""
        caller, catalog = await self.model_caller(request), self.state.catalog
        props = await (catalog.props(caller) if caller.model else self.admit())
        served = await catalog.find(caller, props)
        if request.needs_scorer:  # its reply must name the engine that scores it
            # A failure is raised when the request is scored, after its input has been checked.
            with suppress(*FAILURES):
                await served.choose_engine(caller, props.sleeping)
        vocabulary, queue = await served.vocabulary(caller), self.state.queue
        self.binding = Binding(served, vocabulary, queue, caller, request, props.sleeping)
        return self.binding

    async def infill(self, binding: Binding, request: WithFiles) -> Infill | None:
        """The suffix and extra files. None if the request is an ordinary completion."""
        support, vocabulary = binding.served.infill, binding.vocabulary
        if request.suffix is None:
            return None
        if support.applies(vocabulary, request.suffix):
            layout = await support.layout(binding.caller, vocabulary)
            return Infill(layout, request.suffix, request.files)
        if request.suffix:
            self.reply_headers[_FIM_HEADER] = "suffix-dropped"
        return None

    async def relay_if_supported(self) -> web.StreamResponse | None:
        """None if there is no llama-server, or if it lacks this route or cannot serve it."""
        if self.state.upstream is None:
            return None
        await self._received()  # kept, in case we must answer
        with suppress(passthrough.Declined):
            return await self.relay(unless=(404, 501))
        return None

    async def relay(
        self, changes: bodies.Json | None = None, unless: Container[int] = ()
    ) -> web.StreamResponse:
        """Passes the request on, with these fields of its body changed."""
        upstream, request = self.state.upstream, self.request
        if upstream is None:
            await self.admit()
            raise ApiError(
                501,
                "scoreproxy runs without an upstream, so it only scores and tokenizes; start it "
                "with --upstream for generation and llama-server's other routes",
            )
        await self.state.guard.keep_tools_closed(self.path)
        changes, query = changes or {}, request.rel_url.raw_query_string
        if self.pinned_model:  # a router reads a POST's model from the body, others' from the query
            if request.method == "POST" and request.content_type != "multipart/form-data":
                changes = changes | {"model": self.pinned_model}
            else:
                query = "&".join(filter(None, [f"model={quote(self.pinned_model, '')}", query]))
        body = await self.body() if changes else self._body
        data = body.raw if body else self._raw
        if body and changes and not body.flaw:
            data = await body.compute(bodies.dump, body.fields | changes)
        target = f"{self._raw_path}?{query}"
        return await passthrough.relay(upstream, request, target, data, unless)
