"""How much host memory this process can still take."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# For versions 2 and 1 of control groups: the files of limits, the file of usage, and the prefix of its breakdown.
CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
DASK_PAUSES_AT = 0.8  # Of a worker's limit, by default. Soon after, the worker is killed.


def available_bytes() -> int:
    """Free memory, or what is left under the tightest limit on this process if that is less."""
    process = psutil.Process()
    resident = process.memory_info().rss
    rooms = *_room_under_ulimits(process), *_room_in_cgroups(resident), *_room_in_dask_workers(resident)
    return int(max(0, min([psutil.virtual_memory().available, *rooms])))


def _room_under_ulimits(process: psutil.Process) -> Iterator[int]:
    """`ulimit -v` and `-d` count all memory that was asked for, used or not. Linux and FreeBSD enforce them."""
    if hasattr(process, "rlimit"):
        taken = process.memory_info()
        for kind, used in (psutil.RLIMIT_AS, taken.vms), (psutil.RLIMIT_DATA, taken.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used


def _room_in_cgroups(resident: int) -> Iterator[int]:
    """In this process's control groups and their parents, as of a container or a batch job. psutil omits these."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_files, usage_file, prefix = CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / group for group in (own, *own.parents)):
            if limits := [int(text) for name in limit_files if (text := _read(folder / name)).isdigit()]:
                # Usage includes cached files, which the system gives up when it must.
                parts = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                cached = sum(int(parts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield min(limits) - (int(_read(folder / usage_file) or resident) - cached)


def _room_in_dask_workers(resident: int) -> Iterator[float]:
    # Not `get_worker`, which answers only on the task's own thread.
    for worker in list(sys.modules["distributed"].Worker._instances) if "distributed" in sys.modules else ():
        if worker.status.name in ("running", "paused") and worker.memory_manager.memory_limit:
            yield DASK_PAUSES_AT * worker.memory_manager.memory_limit - resident


def _read(file: Path) -> str:
    return file.read_text().strip() if file.exists() else ""
