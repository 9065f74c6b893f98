"""The host memory available to this process, within its cgroups' limits."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
# Past a limit the system kills the process, so this share of each limit is left free.
_KEPT_FREE = 1 / 20


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cache_prefix: str  # marks the counts in memory.stat that include descendant cgroups


_FILES = {
    "cgroup": _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    "cgroup2": _Files(("memory.max", "memory.high"), "memory.current", ""),
}


def _lines(path: Path) -> list[str]:
    """The file's lines, or none if it is unreadable: a cgroup has only the files of its own controllers."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


def _counts(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(count) for name, count, *_ in map(str.split, _lines(path))}


def _mount_path(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))


def _groups() -> Iterator[tuple[Path, _Files]]:
    """The process's cgroup and its ancestors, where Slurm and systemd set their limits."""
    own = {}
    for line in _lines(_PROC / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines(_PROC / "self/mountinfo"):
        fields = line.split(" ")
        kind = fields[-3]
        if kind in own and (kind == "cgroup2" or "memory" in fields[-1].split(",")):
            # A container may be shown only its own part of the cgroup tree.
            root, mount = map(_mount_path, fields[3:5])
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((mount / group, _FILES[kind]) for group in (below, *below.parents))


def _limit_of(group: Path, files: _Files) -> int | None:
    found = [int(text) for name in files.limits for text in _lines(group / name) if text != "max"]
    return min(found, default=None)


def _machine() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def host_limit() -> int:
    return min([_machine(), *filter(None, (_limit_of(*group) for group in _groups()))])


def host_room() -> int:
    """How many more bytes can safely be pinned now. The page cache counts as free."""
    machine = _machine()
    rooms = [_counts(_PROC / "meminfo").get("MemAvailable", machine // 1024) * 1024 - machine * _KEPT_FREE]
    for group, files in _groups():
        if (limit := _limit_of(group, files)) and limit < machine:
            counts = _counts(group / "memory.stat")
            cache = sum(counts.get(f"{files.cache_prefix}{age}_file", 0) for age in ("active", "inactive"))
            rooms.append(limit * (1 - _KEPT_FREE) - sum(map(int, _lines(group / files.usage))) + cache)
    return max(int(min(rooms)), 0)
