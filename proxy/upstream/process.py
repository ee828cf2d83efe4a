"""Finds the llama-server behind a local address, and looks at what it was started with."""

import contextlib
import mmap
import os
import re
from pathlib import Path

import psutil

from proxy.upstream.flags import Flags
from scorer import system
from scorer.addresses import Address
from scorer.identity import FileVersion
from scorer.system import ProcessView

_EVERYWHERE = ("0.0.0.0", "::")
_CLOCK_TICK = 0.02
_LIBRARY = re.compile(r"(lib)?llama.*\.(so|dll|dylib)")


class ServerProcess:
    """Its command line and environment may hold API keys, so we keep only `flags` of them."""

    def __init__(self, process: psutil.Process, view: ProcessView) -> None:
        self._view = view
        self.is_running = view.is_running
        self.uses_a_gpu = view.uses_a_gpu
        self.folder = process.cwd()
        environment = process.environ()
        folders = system.config_folders(environment)
        paths = (self.inside(f"{folder}/llama.cpp/config.ini") for folder in folders)
        configs = [path for path in paths if path.is_file()]
        reads_them = self.knows("config.ini", beside="LLAMA_ARG_CTX_SIZE") if configs else False
        configs = configs if reads_them else []  # older builds read no config file
        texts = [path.read_text(encoding="utf-8", errors="replace") for path in configs]
        self.flags = Flags(process.cmdline()[1:], environment, texts)
        are_unchanged = all(self.started_after(FileVersion.of(str(path))) for path in configs)
        self.flags_are_certain = reads_them is not None and are_unchanged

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
        return max(file.changed, file.modified) / 1e9 < self._view.started + _CLOCK_TICK

    def holds(self, file: FileVersion) -> bool:
        """Whether it has mapped this very file, and the file has not been written to since."""
        return self.started_after(file) and _maps(self._view, file)

    def knows(self, word: str, beside: str) -> bool | None:
        """Looks for a feature's name in the program's code, since build numbers are often 0.

        Every build has `beside` in the file that would hold `word`. None if no such file is found,
        as after an update has replaced it.
        """
        paths = {mapped.path for mapped in self._view.mapped_files}
        libraries = [self.inside(path) for path in paths if _LIBRARY.match(os.path.basename(path))]
        found = None
        for program in (*libraries, Path(self._view.program)):
            with (
                contextlib.suppress(OSError, ValueError),
                program.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code,
            ):
                if code.find(beside.encode()) >= 0:
                    found = found or code.find(word.encode()) >= 0
        return found

    def inside(self, path: str) -> Path:
        """The file that this path means to the process, which may run in a container."""
        return Path(self._view.root + os.path.join(self.folder, path))


def _listeners(address: Address) -> set[int | None]:
    if address.socket:
        name, target = os.path.basename(address.socket), os.path.realpath(address.socket)
        owners: set[int | None] = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if "llama" in process.name():
                    bound = (str(c.laddr) for c in process.net_connections("unix"))
                    paths = (os.path.join(process.cwd(), p) for p in bound if p.endswith(name))
                    owners |= {process.pid for path in paths if os.path.realpath(path) == target}
        return owners
    host = address.url.host
    ours = {a.address for addresses in psutil.net_if_addrs().values() for a in addresses}
    if not (address.is_local or host in (*ours, *_EVERYWHERE)):
        return set()
    hosts = ("127.0.0.1", "::1") if host in ("localhost", *_EVERYWHERE) else (host,)
    wanted = {(ip, address.url.port) for ip in (*hosts, *_EVERYWHERE)}
    owners = {pid for pid, ip, port in system.listeners() if (ip, port) in wanted}
    return set() if None in owners else owners  # the pid of another user's socket is hidden


def _maps(view: ProcessView, file: FileVersion) -> bool:
    # On Btrfs and overlays a mapping shows another device than `stat` does, and in a container
    # another path. So the inode must match, and one of the two.
    return any(
        mapped.device == file.device or mapped.path == os.path.realpath(file.path)
        for mapped in view.mapped_files
        if mapped.inode == file.inode
    )
