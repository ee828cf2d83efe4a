"""Everything that differs between operating systems. The rest of the source is portable."""

import contextlib
import ctypes
import math
import os
import platform
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# Arguments for Popen that keep the terminal's Ctrl-C from reaching the child.
OWN_PROCESS_GROUP: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    OWN_PROCESS_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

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


class ProcessView:
    """What Linux shows of another process, beyond what psutil does. Elsewhere it is an OSError."""

    mapped_files: list[MappedFile]
    started: float  # as `time.time`
    _stat: int

    def __init__(self, process: psutil.Process) -> None:
        self.root = f"/proc/{process.pid}/root"  # its file system, which may be a container's
        self.program = f"/proc/{process.pid}/exe"
        if sys.platform != "linux":
            raise OSError("only Linux shows which files a process has mapped")
        # Once open, this file stays the same process's, even if its pid is used again.
        self._stat = os.open(f"/proc/{process.pid}/stat", os.O_RDONLY)
        weakref.finalize(self, os.close, self._stat)
        # psutil's list has no inodes, and hides that a file was deleted.
        maps = Path(f"/proc/{process.pid}/maps").read_text(errors="surrogateescape")
        self.mapped_files = []
        for _, _, _, device, inode, *path in (x.split(maxsplit=5) for x in maps.splitlines()):
            number = os.makedev(*(int(part, 16) for part in device.split(":")))
            self.mapped_files.append(MappedFile(number, int(inode), "".join(path)))
        # psutil counts from a time of boot that is rounded to whole seconds.
        since_boot = process.create_time() - psutil.boot_time()
        self.started = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot

    def is_running(self) -> bool:
        """This is asked for every request, and psutil's own check is slow."""
        try:
            os.lseek(self._stat, 0, os.SEEK_SET)
            return bool(os.read(self._stat, 1))
        except OSError:
            return False
