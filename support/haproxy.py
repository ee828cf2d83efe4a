"""The real HAProxy on deploy/haproxy.cfg, with only the ports changed."""

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import servers

CONFIG = Path(__file__).parents[1] / "deploy" / "haproxy.cfg"


@contextmanager
def balancer(replicas, round_robin=False):
    port, text = servers.free_port(), CONFIG.read_text()
    ports = {"8000": port, "8081": replicas[0].port, "8082": replicas[1].port}
    text = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda match: str(ports[match[0]]), text)
    if round_robin:
        text = re.sub(r"balance hash .*", "balance roundrobin", text)
    with tempfile.NamedTemporaryFile("w", suffix=".cfg") as file:
        file.write(text)
        file.flush()
        with servers.Server(["haproxy", "-db", "-f", file.name], port).wait_for() as server:
            yield server
