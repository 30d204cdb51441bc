"""Built plans and models' verdicts on disk, safe for several workers to share."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock

from headrace.schemas.service.service import Service

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """A file such as `NAME-KEY.plan`, a plain TensorRT plan, beside `NAME-KEY.sha256`, its digest."""

    path: Path
    build: Callable[[], bytes]

    def read(self) -> bytes | None:
        """None where the file is missing or damaged."""
        try:
            content = self.path.read_bytes()
            digest = self.path.with_suffix(".sha256").read_bytes()
        except OSError:
            return None
        return content if digest == _digest(content) else None

    def get(self, refused: bytes | None = None) -> bytes:
        """The content, built if need be. `refused` is a copy that TensorRT would not load."""
        if (content := self.read()) and content != refused:
            return content
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                # Workers that start together wait here for the first one's build.
                stack.enter_context(FileLock(self.path.with_suffix(".lock")))
            except OSError as error:
                log.warning("can't lock the plan cache", extra={"error": str(error)})
            if (content := self.read()) and content != refused:
                return content
            content = self.build()
            try:
                _replace(self.path, content)
                _replace(self.path.with_suffix(".sha256"), _digest(content))
            except OSError as error:
                log.warning(
                    "can't write to the plan cache, so each start repeats this work", extra={"error": str(error)}
                )
            return content


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, service: Service) -> "Cache":
        if folder := service.file.worker.plan_cache:
            return cls(service.source.folder / Path(folder).expanduser())
        return cls(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace" / "plans")

    def entry(self, name: str, key: object, build: Callable[[], bytes], suffix: str = "plan") -> Entry:
        """`key` holds all that the content depends on, so a stale one is never found."""
        digest = _digest(json.dumps(key, default=repr).encode()).decode()
        return Entry(self.folder / f"{name}-{digest[:24]}.{suffix}", build)

    def finding(self, name: str, key: object, kind: type[T], find: Callable[[], T]) -> T:
        """What `find` gives, kept as JSON."""
        entry = self.entry(name, [kind.__name__, key], lambda: msgspec.json.encode(find()), "json")
        return msgspec.json.decode(entry.get(), type=kind)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
