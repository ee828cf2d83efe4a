"""The tokenizing process. Apart from scoring, so that neither waits for or ends the other.

It answers short commands itself, shortest first. A long one gets a fork, which can be ended in
the middle of a call to libllama, and whose memory goes back to the system.
"""

import gc
import os
import pickle
import signal
import socket
import threading
import traceback
import warnings
from types import FrameType

from scorer.errors import ScorerError
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions
from scorer.text import templates
from scorer.text.resuming import ResumingTokenizer
from scorer.text.vocabulary import Tokenizer
from scorer.work import Reply
from scorer.worker.channel import Channel, give_way
from scorer.worker.messages import Apply, Call, Cancel, Fork, TooSlow

_SHORT_SECONDS = 0.02  # of CPU time
# A template's first use compiles it, and a fork would not keep the result.
_UNTIMED = (templates.render_one, templates.render_all)


class _OutOfTime(BaseException):
    pass


def _interrupt(_: int, frame: FrameType | None) -> None:
    # The signal may come just after the command has ended.
    if any(caller.f_code is _run.__code__ for caller, _ in traceback.walk_stack(frame)):
        raise _OutOfTime


def _run(tokenizer: Tokenizer, command: Apply) -> object:
    try:
        return command.rule(tokenizer, *command.args, **command.kwargs)
    except ScorerError as error:
        return error
    except Exception as error:
        return ScorerError(f"tokenizing failed: {type(error).__name__}")


def _run_if_short(tokenizer: Tokenizer, command: Apply) -> object:
    """A few bytes can ask for much work. Rules are pure, so one can be dropped and begun anew."""
    signal.setitimer(signal.ITIMER_PROF, 0 if command.rule in _UNTIMED else _SHORT_SECONDS)
    try:
        return _run(tokenizer, command)
    except _OutOfTime:
        return TooSlow()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve_as_fork(tokenizer: Tokenizer, connection: socket.socket) -> None:
    def exit_with_caller() -> None:
        try:
            connection.recv(1)
        finally:
            os._exit(0)

    give_way()
    with connection.makefile("rwb") as stream:
        command = pickle.load(stream)
        threading.Thread(target=exit_with_caller, daemon=True).start()
        pickle.dump(_run(tokenizer, command), stream, pickle.HIGHEST_PROTOCOL)


def _fork(channel: Channel, tokenizer: Tokenizer) -> None:
    with channel.take_socket() as connection:
        if os.fork() == 0:
            try:
                channel.disown()
                _serve_as_fork(tokenizer, connection)
            finally:
                os._exit(0)


def serve(channel: Channel, tokenizer: Tokenizer) -> None:
    signal.signal(signal.SIGPROF, _interrupt)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks leave no zombies
    # The only other thread is the channel's, and a fork uses nothing of that.
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    waiting: dict[int, bytes] = {}
    while True:
        for _ in range(channel.inbox.qsize() or int(not waiting)):
            match channel.inbox.get():
                case Call(id, bytes() as command):
                    waiting[id] = command
                case Call(id, Fork()):
                    _fork(channel, tokenizer)
                    channel.send(Reply(id, None))
                case Cancel(id):
                    waiting.pop(id, None)
        if waiting:
            id = min(waiting, key=lambda id: len(waiting[id]))
            channel.send(Reply(id, _run_if_short(tokenizer, pickle.loads(waiting.pop(id)))))


def main() -> None:
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, ScorerOptions)
    try:
        tokenizer = LlamaTokenizer(options)
    except ScorerError as error:
        channel.send(Reply(0, error))
        return
    channel.send(Reply(0, tokenizer.vocabulary))
    gc.freeze()  # a collection would outlast a short command, and copy a fork's pages
    serve(channel, ResumingTokenizer(tokenizer))


if __name__ == "__main__":
    main()
