"""Built plans on disk, safe for several workers to share."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from headrace.schemas.service import Service

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """`NAME-KEY.plan`, a plain TensorRT plan, beside `NAME-KEY.sha256`, its digest."""

    path: Path
    build: Callable[[], bytes]

    def read(self) -> bytes | None:
        """None where the plan is missing or damaged."""
        try:
            plan = self.path.read_bytes()
            digest = self.path.with_suffix(".sha256").read_bytes()
        except OSError:
            return None
        return plan if digest == _digest(plan) else None

    def get(self, refused: bytes | None = None) -> bytes:
        """The plan, built if need be. `refused` is a copy that TensorRT would not load."""
        if (plan := self.read()) and plan != refused:
            return plan
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                # Workers that start together wait here for the first one's build.
                stack.enter_context(FileLock(self.path.with_suffix(".lock")))
            except OSError as error:
                log.warning("can't lock the plan cache", extra={"error": str(error)})
            if (plan := self.read()) and plan != refused:
                return plan
            plan = self.build()
            try:
                _replace(self.path, plan)
                _replace(self.path.with_suffix(".sha256"), _digest(plan))
            except OSError as error:
                log.warning("can't save the plan, so each start will build it", extra={"error": str(error)})
            return plan


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, service: Service) -> "Cache":
        if folder := service.file.worker.plan_cache:
            return cls(service.source.folder / Path(folder).expanduser())
        return cls(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace" / "plans")

    def entry(self, name: str, key: object, build: Callable[[], bytes]) -> Entry:
        """`key` holds all that the plan depends on, so a stale plan is never found."""
        return Entry(self.folder / f"{name}-{_digest(json.dumps(key).encode()).decode()[:24]}.plan", build)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
