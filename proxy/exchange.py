"""One request on its way through the proxy: its body, its admission, and its way upstream."""

from dataclasses import replace
from urllib.parse import quote, unquote

from aiohttp import web
from multidict import CIMultiDict

from proxy import bodies, passthrough
from proxy.bodies import Body, Schema
from proxy.errors import ApiError
from proxy.models.props import Props
from proxy.schemas import ModelRequest
from proxy.service import Service
from proxy.session import Session
from proxy.upstream import Caller

_MODEL_PREFIX = "/scoreproxy/models/"


class Exchange:
    def __init__(self, request: web.Request, service: Service) -> None:
        self.request = request
        self.service = service
        self.reply_headers: CIMultiDict[str] = CIMultiDict()  # for a reply of our own
        self.session: Session | None = None
        self.pinned_model: str | None = None
        self._raw_path = request.rel_url.raw_path
        if self._raw_path.startswith(_MODEL_PREFIX):
            name, _, rest = self._raw_path.removeprefix(_MODEL_PREFIX).partition("/")
            self.pinned_model, self._raw_path = unquote(name), "/" + rest
        self.path = unquote(self._raw_path)
        self._body: Body | None = None
        self._props: Props | None = None

    def redirect(self, path: str, model: str) -> None:
        """Treats this as a request to another path, about this model."""
        self.path = self._raw_path = path
        self.pinned_model = self.pinned_model or model

    @property
    def caller(self) -> Caller:
        return Caller.client(self.request.headers)

    async def body(self) -> Body:
        if self._body is None:
            raw = await bodies.read(self.request, self.service.settings.limits.body_size)
            self._body = bodies.parse(raw)
        return self._body

    async def admit(self) -> Props:
        """Raises llama-server's own refusal if it would refuse this client."""
        if self._props is None:
            props, cors = await self.service.guard.admit(self.caller)
            self.reply_headers.update(cors)
            self._props = props or await self.service.catalog.props(self.caller)
        return self._props

    async def parse(self, schema: type[Schema]) -> Schema:
        await self.admit()
        return bodies.validate(schema, await self.body(), self.service.settings.limits.json_depth)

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

    async def open(self, request: ModelRequest) -> Session:
        """Binds this request to the model that llama-server serves at this moment."""
        caller, catalog = await self.model_caller(request), self.service.catalog
        props = await (catalog.props(caller) if caller.model else self.admit())
        serving = await catalog.serving(caller.model, props)
        vocabulary = await serving.vocabulary(caller)
        self.session = Session(self.service, caller, serving, vocabulary, request, props.sleeping)
        return self.session

    async def relay(self, changes: bodies.Json | None = None) -> web.StreamResponse:
        """Passes the request on, with these fields of its body changed."""
        upstream, request = self.service.upstream, self.request
        if upstream is None:
            await self.admit()
            raise ApiError(
                501,
                "scoreproxy runs without an upstream, so it only scores and tokenizes; start it "
                "with --upstream for generation and llama-server's other routes",
            )
        changes, query = changes or {}, request.rel_url.raw_query_string
        if self.pinned_model:  # a router reads a POST's model from the body, others' from the query
            if request.method == "POST" and request.content_type != "multipart/form-data":
                changes = changes | {"model": self.pinned_model}
            else:
                query = "&".join(filter(None, [f"model={quote(self.pinned_model, '')}", query]))
        body = await self.body() if changes else self._body
        data = body.raw if body else None
        if body and changes and not body.flaw:
            data = bodies.dump(body.fields | changes)
        target = f"{self._raw_path}?{query}"
        return await passthrough.relay(upstream, request, target, data)
