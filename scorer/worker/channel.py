"""A child process's end of the pipes to its parent."""

import contextlib
import os
import pickle
import queue
import threading
from collections.abc import Callable

from scorer import system
from scorer.worker.messages import GREETING, HEADER, frame


class Channel:
    def __init__(self) -> None:
        system.give_way(niceness=0)
        self.clean_up: Callable[[], object] = lambda: None  # runs when the parent has gone
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints goes to the log, and not among our messages
        self._output.write(GREETING)
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the parent is gone, and `_receive` will notice
            self._output.write(frame(message))
            self._output.flush()

    def _receive(self) -> None:
        # However the parent ends, its pipe closes. That ends this process even in mid-decode.
        try:
            while header := self._input.read(HEADER.size):
                self.inbox.put(pickle.loads(self._input.read(*HEADER.unpack(header))))
        finally:
            self.clean_up()
            os._exit(0)
