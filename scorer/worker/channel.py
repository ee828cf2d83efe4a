"""A child process's end of its socket to its parent."""

import contextlib
import os
import pickle
import queue
import socket
import sys
import threading
from pathlib import Path

from scorer.worker.messages import HEADER, frame


def give_way(niceness: int = 5) -> None:
    """If memory runs out, the kernel is to end this process and not llama-server or the parent."""
    with contextlib.suppress(OSError):
        os.nice(niceness)
        Path("/proc/self/oom_score_adj").write_text("1000")


class Channel:
    def __init__(self) -> None:
        give_way(niceness=0)
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._socket.setblocking(True)
        self._sending = threading.Lock()
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending, contextlib.suppress(OSError):  # the receiver ends the process
            self._socket.sendall(data)

    def take_socket(self) -> socket.socket:
        """The next one that the parent has handed over."""
        with socket.fromfd(int(sys.argv[2]), socket.AF_UNIX, socket.SOCK_STREAM) as hatch:
            _, (descriptor,), _, _ = socket.recv_fds(hatch, 1, 1)
        return socket.socket(fileno=descriptor)

    def disown(self) -> None:
        """For a fork, whose copy of the socket would hide the end of the original."""
        os.close(self._socket.fileno())

    def _receive(self) -> None:
        # However the parent ends, its socket closes, and that ends this process even in mid-decode.
        try:
            stream = self._socket.makefile("rb")
            while header := stream.read(HEADER.size):
                self.inbox.put(pickle.loads(stream.read(*HEADER.unpack(header))))
        finally:
            os._exit(0)
