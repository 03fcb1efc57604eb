"""How much host memory this process can still take."""

from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """Free memory, or what is left under the limit of a container or batch job if that is less."""
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in _cgroup_limits())]))


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's control groups and their parents, which psutil omits."""
    if not MEMBERSHIP.exists():
        return []
    files = []
    for line in MEMBERSHIP.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)  # Versions 2 and 1.
        group = Path(path.lstrip("/"))
        files += [CGROUP_ROOT / controller / folder / name for folder in (group, *group.parents) if name]
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text.isdigit()]
