"""The memory that Linux's control groups leave to this process, in a container or a Slurm job."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROCESS = Path("/proc/self")


class _Files(NamedTuple):
    limit: str
    used: str
    # The entries of memory.stat for the file cache, which the kernel frees before it kills.
    cache: tuple[str, str]


# By the type of the file system, for versions 1 and 2.
_FILES = {
    "cgroup": _Files(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Files("memory.max", "memory.current", ("active_file", "inactive_file")),
}


def _lines(path: Path) -> list[str]:
    """The lines of a file, which other systems lack, as does a group without that controller."""
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _own_groups() -> dict[str, PurePosixPath]:
    groups = {}
    for line in _lines(PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    return groups


def _folders() -> Iterator[tuple[Path, _Files]]:
    """The process's own group and each one above it, since all their limits hold."""
    groups = _own_groups()
    for line in _lines(PROCESS / "mountinfo"):
        mount, _, system = line.partition(" - ")
        kind = system.partition(" ")[0]
        top, folder = mount.split()[3:5]
        # A container's mount begins at its own group, and not at the host's root.
        if kind in groups and groups[kind].is_relative_to(top):
            own = groups[kind].relative_to(top)
            for group in (own, *own.parents):
                yield Path(folder, group), _FILES[kind]


def _free_in(folder: Path, files: _Files) -> float:
    limit = _lines(folder / files.limit)
    used = _lines(folder / files.used)
    if not (limit and used) or limit == ["max"]:
        return math.inf
    entries = map(str.split, _lines(folder / "memory.stat"))
    cache = sum(int(entry[1]) for entry in entries if entry[0] in files.cache)
    return int(limit[0]) - int(used[0]) + cache


def free_bytes() -> float:
    """The memory that the tightest group has left. It is infinite if no group has a limit."""
    return min((_free_in(folder, files) for folder, files in _folders()), default=math.inf)
