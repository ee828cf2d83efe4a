"""Requests that cost far more than they should, if nothing bounds them. Each checks its outcome."""

import asyncio
import contextlib
import functools
import io

import orjson

from support.texts import STORY, random_ids
from support.wire import is_connected

CLIENT_TIMEOUT = 3
# Any three tokens make a model fill in the middle, however badly.
SETTINGS = {
    "limits_client_timeout": CLIENT_TIMEOUT,
    **{f"fim_tokens_{role}": id for id, role in enumerate(("pre", "suf", "mid"), 3)},
}
ECHO = {"echo": True, "logprobs": 1, "max_tokens": 0}
_CUT = {"truncate_prompt_tokens": 100}
_MARKERS = "<|endoftext|>" * 400_000


def _choices(digits):
    return {"items": [{"context": "7" * digits, "continuations": ["a"] * 16384}]}


def _many_ids():
    return orjson.Fragment(b"[%b12345]" % (b"12345," * 14_200_000))


_BODIES = {
    "overlong": lambda: _choices(5000),
    "multiplied": lambda: _choices(1500),
    "markers": lambda: ECHO | _CUT | {"prompt": _MARKERS},
    "uncut markers": lambda: {"prompt": _MARKERS},
    "digits": lambda: ECHO | _CUT | {"prompt": "1234567890" * 2_000_000},
    "suffix": lambda: _CUT | {"prompt": ["a"] * 40, "suffix": "x = 1; " * 30_000, "max_tokens": 0},
    "refused": lambda: ECHO | {"prompt": [[12345] * 2000] * 2000, "logprobs": 300},
    "ids": lambda: ECHO | {"prompt": _many_ids()},
    "cut ids": lambda: ECHO | _CUT | {"prompt": _many_ids()},
    "wide": lambda: ECHO | {"prompt": [random_ids(0, 100)] * 256, "logprobs": 32},
    "book": lambda: {"prompt": STORY * 5000},
    "other book": lambda: {"prompt": STORY[1:] * 5000},
}


@functools.cache
def body(name):
    return orjson.dumps(_BODIES[name]())


class Heavy:
    def __init__(self, session, port, unread=12):
        self._session, self._port, self._unread = session, port, unread
        for name in _BODIES:
            body(name)
        self.inputs = {
            "An overlong context, 16,384 continuations": self._expecting("overlong", 400),
            "A context that fits, 16,384 continuations": self._expecting("multiplied", 400),
            "4 x 400,000 special tokens, truncated": self.cut_markers,
            "The same to `/tokenize`; the clients leave": self.abandoned_markers,
            "20 MB of digits, truncated": self._expecting("digits", 200),
            "A 210 kB suffix, 40 prompts": self._expecting("suffix", 200),
            "Refused bodies of 24 MB": self._expecting("refused", 400),
            "85 MB of ids, refused": self._expecting("ids", 400),
            "85 MB of ids, truncated": self._expecting("cut ids", 200),
            "Two 3 MB books to `/tokenize`": self.books,
            f"{unread} never read 20 MB, 6 send half of 50 MB": self.stalled_clients,
        }

    def _expecting(self, name, status):
        return functools.partial(self._post, name, status)

    async def _post(self, name, status):
        path = "/v1/completions"
        if name in ("overlong", "multiplied"):
            path = "/scoreproxy/score"
        elif name in ("uncut markers", "book", "other book"):
            path = "/tokenize"
        for _ in range(5):  # the soak kills scorers
            async with self._session.post(path, data=io.BytesIO(body(name))) as response:
                reply = await response.read()
            if response.status != 503:
                break
            await asyncio.sleep(int(response.headers["Retry-After"]))
        assert response.status == status, (name, response.status, reply[:200])

    async def books(self):
        """Two in turn, since a worker remembers the tokens of its last text."""
        for name in ("book", "other book"):
            await self._post(name, 200)

    async def cut_markers(self):
        await asyncio.gather(*(self._post("markers", 200) for _ in range(4)))

    async def abandoned_markers(self):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await asyncio.gather(*(self._post("uncut markers", 200) for _ in range(4)))

    async def stalled_clients(self):
        half = memoryview(body("ids"))[:25_000_000]
        readers = [self._stall(body("wide"), len(body("wide"))) for _ in range(self._unread)]
        await asyncio.gather(*readers, *(self._stall(half, 2 * len(half)) for _ in range(6)))

    async def _stall(self, data, length):
        """Returns when the proxy has dropped the connection."""
        _, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            writer.transport.pause_reading()
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}"
            writer.write(f"{head}\r\n\r\n".encode())
            for start in range(0, len(data), 2**18):
                writer.write(data[start : start + 2**18])
                await writer.drain()
            while is_connected(writer.get_extra_info("socket")):
                await asyncio.sleep(0.2)
