"""Everything that differs between operating systems. The rest of the source is portable."""

import contextlib
import ctypes
import math
import os
import platform
import re
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# Arguments for Popen that keep the terminal's Ctrl-C from reaching the child.
OWN_PROCESS_GROUP: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    OWN_PROCESS_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

_GPU_FILE = re.compile(r"^/dev/(nvidia|dri/|kfd|dxg)|(?i:(nvcuda|amdhip64\w*|vulkan-1)\.dll$)")
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# prctl(PR_SET_PDEATHSIG, SIGKILL) outlasts exec. Python's ignoring of SIGPIPE would too.
_END_WITH_PARENT = (
    "import ctypes, os, signal, sys; ctypes.CDLL(None).prctl(1, signal.SIGKILL); "
    "signal.signal(signal.SIGPIPE, signal.SIG_DFL); os.execvp(sys.argv[1], sys.argv[1:])"
)


def _output(*command: str) -> str:
    """Empty if the program is missing or fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return str(
            subprocess.check_output(command, timeout=10, errors="replace", **options)
        ).strip()
    return ""


def graphics_card() -> str:
    """The name of a GPU that llama.cpp could use here, whatever it was built for. Else empty."""
    if sys.platform == "darwin":
        return "Apple GPU" if platform.machine() == "arm64" else ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    nvidia = _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    return nvidia.partition("\n")[0] or ("AMD GPU" if os.access("/dev/kfd", os.W_OK) else "")


def with_dependencies(library: ctypes.CDLL, names: Iterable[str]) -> list[ctypes.CDLL]:
    """Where to look for the symbols of a library's dependencies. Windows does not search those."""
    if sys.platform != "win32":
        return [library]
    folder = Path(library._name).parent
    files = (folder / f"{prefix}{name}.dll" for name in names for prefix in ("", "lib"))
    return [library, *(ctypes.CDLL(str(file)) for file in files if file.exists())]


def usable_cores() -> int:
    """Physical cores. More threads slow ggml badly, since its threads wait for each other."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
        with contextlib.suppress(OSError, ValueError):  # a container's quota, or "max"
            quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
            cores = min(cores, math.ceil(quota / period))
    if sys.platform == "darwin":  # all threads would wait for those on efficiency cores
        fast = _output("/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu")
        cores = int(fast) if fast.isdecimal() else cores
    return cores


def usable_memory() -> int:
    """In bytes, whether free or not."""
    total: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container's limit, or "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def processor() -> list[str]:
    """The CPU's model and instruction sets. Where those cannot be read, the host and its system.

    A Mac's system matters, since it brings the BLAS library that libllama computes with.
    """
    lines = {platform.machine(), platform.node(), platform.version()}
    with contextlib.suppress(OSError):
        described = Path("/proc/cpuinfo").read_text().splitlines()
        fields = ("model name", "flags", "Features", "CPU part")
        lines = {line for line in described if line.startswith(fields)} or lines
    return sorted(lines)


def give_way(niceness: int) -> None:
    """Lowers this process's priority, and makes it the first to be killed if memory runs out."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.nice(niceness)
            Path("/proc/self/oom_score_adj").write_text("1000")


def ending_with_us(command: list[str]) -> list[str]:
    """On Linux, wraps a command so that it is killed even if we are killed without warning."""
    wrapper = [sys.executable, "-I", "-S", "-c", _END_WITH_PARENT]
    return wrapper + command if sys.platform == "linux" else command


def allow_open_files(wanted: int) -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def return_freed_memory(block_size: int) -> None:
    """glibc keeps what is freed. This returns it now, and blocks of this size from now on."""
    if _libc and hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_MMAP_THRESHOLD, block_size)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * block_size)
        _libc.mallopt(_M_ARENA_MAX, 1)  # a thread's own arena is never trimmed at its top
        _libc.malloc_trim(0)


def reset_on_close(connection: socket.socket) -> None:
    """After an ordinary close the kernel keeps what is unsent, and the peer is not told."""
    no_linger = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)


def notify_systemd(state: str) -> None:
    if sys.platform == "linux" and (address := os.environ.get("NOTIFY_SOCKET")):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out, contextlib.suppress(OSError):
            out.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


class MappedFile(NamedTuple):
    device: int
    inode: int
    path: str


def listeners() -> Iterator[tuple[int | None, str, int]]:
    """The pid, address and port of each listening socket. Another user's pid may be hidden."""
    try:
        owned: list[tuple[int | None, Any]] = [(c.pid, c) for c in psutil.net_connections("tcp")]
    except psutil.AccessDenied:  # macOS shows that list only to root, but shows one's own processes
        owned = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                owned += [(process.pid, c) for c in process.net_connections("tcp")]
    return (
        (pid, c.laddr.ip, c.laddr.port)
        for pid, c in owned
        if c.status == psutil.CONN_LISTEN and c.laddr
    )


def config_folders(environment: Mapping[str, str]) -> list[str]:
    """Where a program with these variables finds the system's configuration, and its user's."""
    if sys.platform == "win32":
        return [environment[name] for name in ("PROGRAMDATA", "APPDATA") if name in environment]
    return ["/etc", environment.get("XDG_CONFIG_HOME") or f"{environment.get('HOME', '')}/.config"]


class ProcessView:
    """What the system shows of another process. Only Linux identifies the files that it maps."""

    def __init__(self, process: psutil.Process) -> None:
        self.root = ""  # of its file system, which may be a container's
        self.program = process.exe()
        self.started: float = process.create_time()
        self.is_running: Callable[[], bool] = process.is_running
        self.mapped_files: list[MappedFile] = []
        self.uses_a_gpu = False
        if sys.platform == "linux":
            self._look_at_proc(process)
        elif sys.platform == "win32":
            self.mapped_files = [MappedFile(0, -1, mapped.path) for mapped in process.memory_maps()]
        else:  # macOS lists no mappings. A build keeps its libraries beside the program or in lib.
            folder = Path(self.program).resolve().parent
            near = (*folder.glob("*.dylib"), *folder.parent.glob("lib/libllama*"))
            self.mapped_files = [MappedFile(0, -1, str(path)) for path in near]
            self.uses_a_gpu = bool(graphics_card())  # Metal is on by default
        self.uses_a_gpu |= any(_GPU_FILE.search(file.path) for file in self.mapped_files)

    def _look_at_proc(self, process: psutil.Process) -> None:
        if sys.platform == "linux":
            self.root, self.program = f"/proc/{process.pid}/root", f"/proc/{process.pid}/exe"
            # Each request asks, and psutil's check is slow. An open file stays the same process's.
            stat = os.open(f"/proc/{process.pid}/stat", os.O_RDONLY)
            weakref.finalize(self, os.close, stat)
            self.is_running = partial(_is_readable, stat)
            # psutil's list has no inodes, and hides that a file was deleted.
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="surrogateescape")
            for _, _, _, device, inode, *path in (x.split(maxsplit=5) for x in maps.splitlines()):
                number = os.makedev(*(int(part, 16) for part in device.split(":")))
                self.mapped_files.append(MappedFile(number, int(inode), "".join(path)))
            # psutil counts from a time of boot that is rounded to whole seconds.
            since_boot = self.started - psutil.boot_time()
            self.started = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot


def _is_readable(descriptor: int) -> bool:
    try:
        os.lseek(descriptor, 0, os.SEEK_SET)
        return bool(os.read(descriptor, 1))
    except OSError:
        return False
