"""Exact bytes: a client that sends them, and a fake upstream that answers with them."""

import json
import socket
import socketserver
import threading
from contextlib import contextmanager


def connect(server, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(head.replace("\n", "\r\n").encode() + b"\r\n\r\n" + body)
    return connection


def start_post(server, path, fields):
    """A request in flight. Closing the socket hangs up."""
    body = json.dumps(fields).encode()
    return connect(
        server, f"POST {path} HTTP/1.1\nHost: localhost\nContent-Length: {len(body)}", body
    )


def is_connected(connection):
    """Without reading, which a stalled client must not do."""
    return not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def read_until(connection, ending=None):
    data = b""
    while not (ending and ending in data) and (chunk := connection.recv(65536)):
        data += chunk
    return data


@contextmanager
def fake_upstream(answer):
    """Yields its address. `answer` gets each request's head and the connection's handler."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while head := b"".join(
                iter(lambda: self.rfile.readline().strip(b"\r\n") + b"\n", b"\n")
            ):
                if head.startswith(b"GET /props"):  # the proxy's own check at start-up
                    self.wfile.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                elif answer(head.decode(), self) == "close":
                    return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f":{server.server_address[1]}"
        server.shutdown()
