"""Finds the llama-server behind a local address, and looks at what it was started with."""

import contextlib
import mmap
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from proxy.config.addresses import Address
from proxy.upstream.flags import Flags
from scorer.identity import FileVersion

_EVERYWHERE = ("0.0.0.0", "::")
_CLOCK_TICK = 0.02


class _Mapping(NamedTuple):
    device: int
    inode: int
    path: str


class ServerProcess:
    """Its command line and environment may hold keys, so only `flags` outlives the constructor."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        # Once open, it stays this process's even if the pid is used again.
        self._stat = os.open(f"/proc/{process.pid}/stat", os.O_RDONLY)
        weakref.finalize(self, os.close, self._stat)
        self._mappings = list(_mappings(process.pid))
        self._started = _start_time(process)
        self.folder = process.cwd()
        environment = process.environ()
        configs = [path for path in self._config_paths(environment) if path.is_file()]
        if configs and not self.knows("config.ini"):  # older builds read none
            configs = []
        texts = [path.read_text(encoding="utf-8", errors="replace") for path in configs]
        self.flags = Flags(process.cmdline()[1:], environment, texts)
        self.flags_are_certain = all(self.started_after(FileVersion.of(str(p))) for p in configs)

    @classmethod
    def behind(cls, address: Address, model: FileVersion) -> "ServerProcess | None":
        """None if it cannot be seen, or if the socket is that of a tunnel or of another proxy."""
        with contextlib.suppress(psutil.Error, OSError):
            if len(owners := _listeners(address)) == 1:
                process = psutil.Process(owners.pop())
                maps_model = any(_is_file(mapped, model) for mapped in _mappings(process.pid))
                if maps_model or "llama-server" in process.name():
                    return cls(process)
        return None

    def is_running(self) -> bool:
        """Asked for every request, and psutil's own check is slow."""
        try:
            return bool(os.pread(self._stat, 1, 0))
        except OSError:
            return False

    def started_after(self, file: FileVersion) -> bool:
        return file.changed / 1e9 < self._started + _CLOCK_TICK

    def holds(self, file: FileVersion) -> bool:
        """Whether it has mapped this very file, which has not been written to since."""
        return self.started_after(file) and any(_is_file(m, file) for m in self._mappings)

    def knows(self, word: str) -> bool:
        """Whether its build has a feature, by a word in its code. Build numbers are often 0."""
        names = {m.path for m in self._mappings if "libllama" in os.path.basename(m.path)}
        programs = [self._inside(name) for name in names] + [Path(f"/proc/{self._process.pid}/exe")]
        for program in programs:
            try:
                with program.open("rb") as file:
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
                        if code.find(word.encode()) >= 0:
                            return True
            except OSError:  # it was replaced by a newer build, so is probably recent itself
                return True
        return False

    def _config_paths(self, environment: dict[str, str]) -> list[Path]:
        folder = environment.get("XDG_CONFIG_HOME") or f"{environment.get('HOME', '')}/.config"
        return [self._inside(f"{root}/llama.cpp/config.ini") for root in ("/etc", folder)]

    def _inside(self, path: str) -> Path:
        """As the process sees it, which in a container is not as we do."""
        return Path(f"/proc/{self._process.pid}/root{os.path.join(self.folder, path)}")


def _listeners(address: Address) -> set[int | None]:
    if address.socket:
        name, target = os.path.basename(address.socket), os.path.realpath(address.socket)
        named = (c for c in psutil.net_connections("unix") if c.pid and str(c.laddr).endswith(name))
        return {
            c.pid
            for c in named
            if os.path.realpath(os.path.join(psutil.Process(c.pid).cwd(), str(c.laddr))) == target
        } - {os.getpid()}
    host = address.url.host
    ours = {a.address for addresses in psutil.net_if_addrs().values() for a in addresses}
    if not (address.is_local or host in (*ours, *_EVERYWHERE)):
        return set()
    hosts = ("127.0.0.1", "::1") if host in ("localhost", *_EVERYWHERE) else (host,)
    sockets = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
    owners = {
        c.pid
        for c in sockets
        if c.laddr and c.laddr.port == address.url.port and c.laddr.ip in (*hosts, *_EVERYWHERE)
    }
    return set() if None in owners else owners  # another user's has no pid


def _mappings(pid: int) -> Iterator[_Mapping]:
    # psutil's list has no inodes, and hides that a file was deleted.
    for line in Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape").splitlines():
        _, _, _, device, inode, *path = line.split(maxsplit=5)
        major, minor = (int(number, 16) for number in device.split(":"))
        yield _Mapping(os.makedev(major, minor), int(inode), "".join(path))


def _is_file(mapped: _Mapping, file: FileVersion) -> bool:
    if mapped.inode != file.inode:
        return False
    # Btrfs and overlays show another device here than `stat` does, and containers another path.
    return mapped.device == file.device or mapped.path == os.path.realpath(file.path)


def _start_time(process: psutil.Process) -> float:
    # psutil counts from a time of boot that is rounded to whole seconds.
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
    return time.time() - age
