"""Removing a crashed predecessor from its group.

A join pauses every member until all have rejoined, and a dead one is waited for until its session times out.
So a canary that crashes and restarts would stall the stable variant for that long each time.

Host names and process ids prove nothing, as containers may share both. Instead each worker holds a lock on a temporary
file that its client id names. The system frees that lock only when the process ends.
"""

import fcntl
import os
import re
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import structlog

from headrace.producers.kafka.cluster import Cluster
from headrace.producers.kafka.errors import KafkaError

log = structlog.get_logger(__name__)

_NEW_S = 5


def worker_name() -> str:
    """In timings and spans."""
    return f"{socket.gethostname()}-{os.getpid()}"


@contextmanager
def proof_of_life() -> Iterator[str]:
    """Yields the client id. With no temporary folder to write to, a crashed worker is simply waited for."""
    token = uuid.uuid4().hex
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(_lock_file(token).open("x"))
            stack.callback(_lock_file(token).unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield f"{worker_name()}-{token}"


async def evict_dead_members(cluster: Cluster, group: str, own_id: str) -> int:
    """And what is left of this worker's own last membership. Call it before joining. Returns how many are left."""
    left = 0
    with suppress(KafkaError):
        for member, client in (await cluster.members(group)).items():
            if client == own_id or _has_died(client):
                log.info("removing a dead worker from the group", worker=client)
                await cluster.evict(group, member)
            else:
                left += 1
        for path in _lock_file("").parent.glob(_lock_file("*").name):
            with suppress(OSError):
                # A file that was only just made may not be locked yet.
                if time.time() - path.stat().st_mtime > _NEW_S and _has_died(path.stem):
                    path.unlink()
    return left


def _has_died(client: str) -> bool:
    if not (found := re.fullmatch(r".*-([0-9a-f]{32})", client)):
        return False
    with suppress(OSError), _lock_file(found[1]).open() as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _lock_file(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"headrace-{token}.lock")
