"""POST /v1/chat/completions: complete logprobs, and vLLM's fields."""

import json

from aiohttp import web

from proxy import limits, prompts
from proxy.bodies import Json
from proxy.errors import ApiError, json_response
from proxy.exchange import Exchange
from proxy.generation.contents import align, is_whole, to_content
from proxy.generation.gaps import fill_gaps
from proxy.generation.generator import Generator
from proxy.generation.sample import Sample
from proxy.prompts import Prompt
from proxy.replies import envelope
from proxy.replies.logprobs import ScoredPrompt
from proxy.schemas import ChatRequest
from proxy.session import Session
from proxy.tasks import both, together
from proxy.upstream import end_to_end

# The only way to the generated ids of a chat is the native reply that `verbose` appends.
_ASK_FOR_IDS = {"verbose": True, "return_tokens": True}
_VERBOSE = "__verbose"


async def chat(exchange: Exchange) -> web.StreamResponse:
    fields = (await exchange.body()).fields
    about_prompt = any(
        fields.get(name) is not None for name in ("prompt_logprobs", "truncate_prompt_tokens")
    )
    about_tokens = fields.get("return_token_ids") or (
        fields.get("logprobs") is True and not fields.get("post_sampling_probs")
    )
    if exchange.service.upstream is None or not (
        about_prompt or (about_tokens and not fields.get("stream"))
    ):
        return await exchange.relay()
    request = await exchange.parse(ChatRequest)
    bounds = exchange.service.settings.limits
    limits.check(bounds, "samples", request.n, "n")
    limits.check(bounds, "logprobs", request.prompt_logprobs, "prompt_logprobs")
    if about_prompt and request.has_media:
        raise ApiError(400, "a prompt with images or audio cannot be scored or cut", "messages")
    if request.stream:
        raise ApiError(400, "truncate_prompt_tokens cannot be streamed on chat", "stream")
    return await _Chat(exchange, request, fields).answer(about_prompt)


class _Chat:
    def __init__(self, exchange: Exchange, request: ChatRequest, fields: Json) -> None:
        self._exchange = exchange
        self._request = request
        self._fields = fields
        self._top = max(request.top_logprobs, 1) if request.logprobs else 0
        self._served: Prompt | None = None
        self._raw: bytes | None = None  # llama-server's reply, for as long as nothing has changed

    async def answer(self, about_prompt: bool) -> web.Response:
        request = self._request
        if about_prompt:
            prompt = await self._wanted_prompt()
            reply, rows = await both(self._generate(prompt), self._score(prompt))
            reply |= rows | await (await self._session()).identity()
        else:
            reply = await self._ask_upstream()
            if not request.return_token_ids and self._raw:
                return web.Response(body=self._raw, headers=self._headers)
            prompt = None
        if request.return_token_ids and not request.has_media:
            reply["prompt_token_ids"] = (prompt or await self._served_prompt()).sent
        return json_response(reply)

    async def _session(self) -> Session:
        # Opened late, since a reply with nothing missing needs no model on our side.
        return self._exchange.session or await self._exchange.open(self._request)

    async def _served_prompt(self) -> Prompt:
        """The ids that llama-server makes of the messages."""
        if self._served is None:
            session = await self._session()
            reply = await session.upstream.json("/apply-template", session.caller, self._fields)
            (ids,) = await session.encode([reply["prompt"]])
            bos = session.vocabulary.bos if session.vocabulary.asks_for_bos else None
            added = [] if bos is None or ids[:1] == [bos] else [bos]
            self._served = Prompt(added + ids, len(added))
        return self._served

    async def _wanted_prompt(self) -> Prompt:
        session, request = await self._session(), self._request
        served = await self._served_prompt()
        if "bos_token" in (session.serving.props.chat_template or ""):
            # llama-server has cut the template's own BOS, which no request field turns off.
            session.bos = session.serving.bos(session.vocabulary)
        reserved, cut = int(request.max_tokens != 0), request.truncate_prompt_tokens
        return (await prompts.prepare(session, [[served.sent]], reserved, cut, "messages"))[0]

    async def _score(self, prompt: Prompt) -> Json:
        session, top = await self._session(), self._request.prompt_logprobs
        if top is None:
            return {}
        limits.check_reply(session.settings.limits, len(prompt.ids), top)
        (result,) = await session.score([prompt.span()], top)
        scored = ScoredPrompt(session.vocabulary, prompt, result.scores)
        return {"prompt_logprobs": await scored.prompt_logprobs(top)}

    async def _generate(self, prompt: Prompt) -> Json:
        request, session = self._request, await self._session()
        if request.max_tokens != 0 and prompt.ids == (await self._served_prompt()).ids:
            reply = await self._ask_upstream()
            self._check_length(prompt, reply)
            return reply
        # The chat route takes no ids, so a prompt that we changed goes to the native one.
        samples = [Sample(finish_reason="length")] * request.n
        if request.max_tokens != 0:
            generator = Generator(session, request, self._fields, self._top, fim=False)
            samples = await together(generator.generate(prompt, n) for n in range(request.n))
        choices = []
        for index, sample in enumerate(samples):
            message = {"role": "assistant", "content": sample.text}
            choice = {"index": index, "message": message, "finish_reason": sample.finish_reason}
            self._describe(choice, [entry.token for entry in sample.entries], sample.contents)
            choices.append(choice)
        usage = envelope.usage(len(prompt.ids), sum(s.tokens_generated for s in samples), 0)
        head = await envelope.head(session, "chatcmpl", "chat.completion")
        return head | {"choices": choices, "usage": usage}

    async def _ask_upstream(self) -> Json:
        """One request for each sample, since `verbose` gives only the first one's ids."""
        reply, *others = await together(map(self._ask_once, range(self._request.n)))
        for other in others:
            self._raw = None
            reply["choices"].append(other["choices"][0] | {"index": len(reply["choices"])})
            for name in ("completion_tokens", "total_tokens"):
                reply["usage"][name] += other["usage"]["completion_tokens"]
        return reply

    async def _ask_once(self, sample: int) -> Json:
        exchange, request = self._exchange, self._request
        upstream, caller = exchange.service.upstream, await exchange.model_caller(request)
        assert upstream
        body = self._fields | _ASK_FOR_IDS | {"n": 1, "n_cmpl": 1, "post_sampling_probs": False}
        if (seed := request.seed_of(sample)) is not None:
            body["seed"] = seed
        if request.logprobs:
            body["top_logprobs"] = self._top
        async with upstream.call("/v1/chat/completions", caller, body) as response:
            raw, self._headers = await response.read(), end_to_end(response.headers)
        self._headers.popall("Content-Length", None)
        reply: Json = upstream.parse(raw)
        if "tokens" not in reply.get(_VERBOSE, ()):
            raise ApiError(501, "this llama-server does not reveal a chat's token ids; update it")
        tokens = reply[_VERBOSE]["tokens"]
        if not self._fields.get("verbose"):
            del reply[_VERBOSE]
            raw = _without_verbose(raw)

        (choice,) = reply["choices"]
        given = (choice.get("logprobs") or {}).get("content", [])
        contents = await self._completed(reply, tokens, given) if request.logprobs else []
        self._describe(choice, tokens, contents)
        untouched = (choice.get("logprobs") or {}).get("content", []) == given
        self._raw = raw if untouched else None
        return reply

    async def _completed(self, reply: Json, tokens: list[int], given: list[Json]) -> list[Json]:
        if is_whole(tokens, given):
            return given
        session = await self._session()
        entries = align(session.vocabulary, tokens, given)

        async def context() -> list[int]:
            prompt = await self._served_prompt()
            self._check_length(prompt, reply)
            return prompt.ids

        if not self._request.has_media:  # the scorer cannot see those, so its gaps stay null
            entries = await fill_gaps(session, entries, self._top, context)
        usage = reply["usage"]  # some builds count drafted tokens that came after the end
        usage |= {
            "completion_tokens": len(tokens),
            "total_tokens": usage["prompt_tokens"] + len(tokens),
        }
        return [to_content(session.vocabulary, entry) for entry in entries]

    def _describe(self, choice: Json, tokens: list[int], contents: list[Json]) -> None:
        request = self._request

        def named(content: Json) -> Json:
            by_id = request.return_tokens_as_token_ids
            return content | {"token": f"token_id:{content['id']}"} if by_id else content

        if request.logprobs:
            choice["logprobs"] = {
                "content": [
                    named(c)
                    | {"top_logprobs": [*map(named, c["top_logprobs"][: request.top_logprobs])]}
                    for c in contents
                ]
            }
        if request.return_token_ids:
            choice["token_ids"] = tokens

    @staticmethod
    def _check_length(prompt: Prompt, reply: Json) -> None:
        if (served := reply["usage"]["prompt_tokens"]) != len(prompt.ids):
            raise ApiError(
                409,
                f"llama-server made {served} tokens of these messages and scoreproxy "
                f"{len(prompt.ids)}; score the rendered text on /v1/completions instead",
            )


def _without_verbose(raw: bytes) -> bytes:
    """Cuts the member out, so that every other byte stays llama-server's."""
    start = raw.index(b',"%b":' % _VERBOSE.encode())
    text = raw[start:].decode()
    _, end = json.JSONDecoder().raw_decode(text, text.index(":") + 1)
    return raw[:start] + text[end:].encode()
