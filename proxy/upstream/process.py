"""Finds the llama-server behind a local address, and looks at what it was started with."""

import contextlib
import mmap
import os
from pathlib import Path

import psutil

from proxy.upstream.flags import Flags
from scorer.addresses import Address
from scorer.identity import FileVersion
from scorer.system import ProcessView

_EVERYWHERE = ("0.0.0.0", "::")
_CLOCK_TICK = 0.02
_GPU_FILES = ("/dev/nvidia", "/dev/dri/", "/dev/kfd", "/dev/dxg")


class ServerProcess:
    """Its command line and environment may hold API keys, so we keep only `flags` of them."""

    def __init__(self, process: psutil.Process, view: ProcessView) -> None:
        self._view = view
        self.is_running = view.is_running
        self.uses_a_gpu = any(file.path.startswith(_GPU_FILES) for file in view.mapped_files)
        self.folder = process.cwd()
        environment = process.environ()
        configs = [path for path in self._config_paths(environment) if path.is_file()]
        if configs and not self.knows("config.ini"):  # older builds read no config file
            configs = []
        texts = [path.read_text(encoding="utf-8", errors="replace") for path in configs]
        self.flags = Flags(process.cmdline()[1:], environment, texts)
        self.flags_are_certain = all(self.started_after(FileVersion.of(str(p))) for p in configs)

    @classmethod
    def behind(cls, address: Address, model: FileVersion) -> "ServerProcess | None":
        """None if it cannot be seen, or if the socket belongs to a tunnel or to another proxy."""
        with contextlib.suppress(psutil.Error, OSError):
            if len(owners := _listeners(address)) == 1:
                process = psutil.Process(owners.pop())
                view = ProcessView(process)
                if _maps(view, model) or "llama-server" in process.name():
                    return cls(process, view)
        return None

    def started_after(self, file: FileVersion) -> bool:
        return file.changed / 1e9 < self._view.started + _CLOCK_TICK

    def holds(self, file: FileVersion) -> bool:
        """Whether it has mapped this very file, and the file has not been written to since."""
        return self.started_after(file) and _maps(self._view, file)

    def knows(self, word: str) -> bool:
        """Looks for a feature's name in the program's code, since build numbers are often 0."""
        paths = {mapped.path for mapped in self._view.mapped_files}
        libraries = [self._inside(path) for path in paths if "libllama" in os.path.basename(path)]
        for program in (*libraries, Path(self._view.program)):
            try:
                with program.open("rb") as file:
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
                        if code.find(word.encode()) >= 0:
                            return True
            except OSError:  # an update has replaced the file, so this build is probably recent
                return True
        return False

    def _config_paths(self, environment: dict[str, str]) -> list[Path]:
        folder = environment.get("XDG_CONFIG_HOME") or f"{environment.get('HOME', '')}/.config"
        return [self._inside(f"{root}/llama.cpp/config.ini") for root in ("/etc", folder)]

    def _inside(self, path: str) -> Path:
        """The file that this path means to the process, which may run in a container."""
        return Path(self._view.root + os.path.join(self.folder, path))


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
    return set() if None in owners else owners  # the pid of another user's socket is hidden


def _maps(view: ProcessView, file: FileVersion) -> bool:
    # On Btrfs and overlays a mapping shows another device than `stat` does, and in a container
    # another path. So the inode must match, and one of the two.
    return any(
        mapped.device == file.device or mapped.path == os.path.realpath(file.path)
        for mapped in view.mapped_files
        if mapped.inode == file.inode
    )
