"""A folder of numbered versions, of a model or a table."""

from pathlib import Path
from typing import NamedTuple


class Version(NamedTuple):
    number: int
    #: With its links resolved, so that a swap of those can't mix two versions' files.
    path: Path
    #: Changes when any of its files does.
    stamp: tuple[tuple[str, int, int, int, int], ...]


def versions_in(folder: Path) -> list[Version]:
    """Highest first. Raises `OSError`, also where files vanish meanwhile."""
    entries = [one for one in folder.iterdir() if one.name.isascii() and one.name.isdecimal() and one.is_dir()]
    return sorted((_version(int(one.name), one.resolve()) for one in entries), reverse=True)


def _version(number: int, path: Path) -> Version:
    stats = ((str(file), file.stat()) for file in sorted(path.rglob("*")) if file.is_file())
    return Version(
        number, path, tuple((name, one.st_ino, one.st_size, one.st_mtime_ns, one.st_mode) for name, one in stats)
    )
