"""The lm-eval backend's retries, against a fake server."""

from contextlib import closing, contextmanager

import pytest

from proxy.harness.connection import Connection
from scorer.addresses import parse_address
from scorer.errors import LoadError, Unavailable
from scorer.server.api import Refusal
from support import wire

pytestmark = pytest.mark.quick

CUT_SHORT = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 9\r\n\r\n{"


def reply(status, header=""):
    head = f"HTTP/1.1 {status} X\r\n{header}Connection: close\r\nContent-Length: 2"
    return head.encode() + b"\r\n\r\n{}"


@pytest.fixture
def delays(monkeypatch):
    slept = []
    monkeypatch.setattr("time.sleep", slept.append)
    return slept


@contextmanager
def answered_with(*replies, retries):
    """A client that gets these replies in turn, and must ask for all of them."""
    left = list(replies)

    def answer(head, handler):
        handler.wfile.write(left.pop(0))
        return "close"

    with wire.fake_upstream(answer) as address:
        with closing(Connection(parse_address(address), None, retries)) as client:
            yield client
    assert not left


def test_passing_failures_are_retried_with_back_off_and_one_warning(delays, caplog):
    failures = [*map(reply, (429, 502, 503, 504)), b"", CUT_SHORT, *[reply(503)] * 5]
    with answered_with(*failures, reply(200), retries=10) as client:
        assert client("/a") == {}
    assert delays == [0.5, 1, 2, 4, 8, 16, 32, 64, 120, 120]
    (message,) = caplog.messages
    assert "answered 429" in message and message.endswith("Trying again, up to 10 times")


def test_retry_after_can_only_lengthen_the_delay(delays):
    asked = (reply(429, f"Retry-After: {value}\r\n") for value in (7, 0, "tomorrow"))
    with answered_with(*asked, reply(200), retries=3) as client:
        client("/a")
    assert delays == [7, 1, 2]


@pytest.mark.parametrize(
    ("replies", "retries", "error", "message"),
    [
        ([reply(400)], 8, Refusal, " answered 400"),
        ([reply(500)], 8, Refusal, " answered 500"),
        ([reply(503)], 0, Unavailable, " answered 503"),
        ([reply(429), reply(503)], 1, Unavailable, " answered 503"),
        ([reply(503), b"", b""], 1, LoadError, "nothing answers at"),
    ],
)
def test_the_last_failure_is_raised(delays, caplog, replies, retries, error, message):
    with answered_with(*replies, retries=retries) as client, pytest.raises(error, match=message):
        client("/a")
    assert len(delays) == len(caplog.messages) == min(len(replies) - 1, 1)
