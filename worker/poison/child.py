"""A process that answers for one variant and may die doing so: the worker's end. Its own end is `child_main`."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import msgspec
import structlog

from headrace.schemas.errors import Failure
from headrace.schemas.requests import Label, Messages
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import BackendName
from headrace.worker.answering.batch import Part
from headrace.worker.process.workloads import Workload

log = structlog.get_logger(__name__)

_POLL_S = 0.01
_MEMORY_SHARE = 0.95


class Brief(msgspec.Struct):
    """The service as the worker read it, because its file may have changed since."""

    service: dict[str, Any]
    folder: str
    endpoint: str
    variant: str
    backend: BackendName
    worker: str
    backfill: str | None

    @classmethod
    def of(
        cls,
        service: Service,
        workload: Workload,
        variant: Variant,
        backend: BackendName,
        worker: str,
        versions: Mapping[str, int],
    ) -> Self:
        assert isinstance(service.data, dict)
        # The child serves the worker's versions, which need not be the highest.
        pinned = {
            name: {**spec, "version": versions[name]} if name in versions else spec
            for name, spec in service.data.get("models", {}).items()
        }
        data = service.data | {
            "models": pinned,
            "kafka": {},
            "worker": service.file.worker.model_dump() | {"threads": 1},
        }
        return cls(
            data, str(service.source.folder), workload.endpoint.name, variant.name, backend, worker, workload.backfill
        )


#: A batch's id, and then the fields of its `Messages`, with every default id spelt out.
Sent: TypeAlias = tuple[str, list[bytes | None], list[str], float, dict[int, Failure], list[Label], int, list[int]]


class Died(NamedTuple):
    how: str
    hung: bool


class NeverStarted(Exception):
    pass


async def send(writer: asyncio.StreamWriter, message: object) -> None:
    content = msgspec.msgpack.encode(message)
    writer.writelines([len(content).to_bytes(8), content])
    await writer.drain()


async def receive(reader: asyncio.StreamReader, kind: Any) -> Any:
    size = int.from_bytes(await reader.readexactly(8))
    return msgspec.msgpack.decode(await reader.readexactly(size), type=kind)


def is_near_memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> bool:
    """At its limit Kubernetes kills every process of a container, so the child must go before that."""
    with suppress(OSError, ValueError):
        limit = int((cgroup / "memory.max").read_text())
        used = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        return int(used["anon"]) > limit * _MEMORY_SHARE
    return False


class Child:
    """It is started when needed."""

    def __init__(self, op_timeout_s: float, start_timeout_s: float) -> None:
        self._brief: Brief | None = None
        self._op_timeout_s = op_timeout_s
        self._start_timeout_s = start_timeout_s
        self._process: subprocess.Popen[bytes] | None = None

    async def run(self, raw: Messages, batch: str, brief: Brief) -> list[Part] | Died:
        if self._process is None or self._process.poll() is not None or brief is not self._brief:
            await self._start(brief)
        ids, rest = raw.default_ids(range(len(raw.values))), (raw.now_ms, raw.refused, raw.labels, raw.fetched_ns)
        parts: list[Part] | Died = await self._ask((batch, raw.values, ids, *rest, list(raw.places)), list[Part])
        return parts

    def kill(self) -> None:
        if process := self._process:
            self._process = None
            self._writer.close()
            _kill_group(process)
            process.wait()

    async def _start(self, brief: Brief) -> None:
        self.kill()
        self._brief = brief
        log.warning("trying suspect requests in a child process", variant=brief.variant)
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
            command = [sys.executable, "-P", "-m", "headrace.worker.poison.child_main", str(theirs.fileno())]
            # In a session of its own, Ctrl-C does not reach it.
            self._process = subprocess.Popen(  # noqa: ASYNC220
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        with suppress(TimeoutError):
            if not isinstance(await asyncio.wait_for(self._ask(brief, None), self._start_timeout_s), Died):
                return
        raise NeverStarted

    async def _ask(self, message: object, kind: Any) -> Any:
        process = self._process
        assert process
        began, guard = time.monotonic(), asyncio.create_task(_guard(process))
        try:
            await send(self._writer, message)
            return await receive(self._reader, kind)
        except (EOFError, ConnectionError):
            await asyncio.to_thread(_await_exit, process)
            self.kill()
            status = process.returncode
            how = f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
            return Died(how, hung=status == 1 and time.monotonic() - began >= self._op_timeout_s)
        except asyncio.CancelledError:
            self.kill()
            raise
        finally:
            guard.cancel()


def _await_exit(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)


async def _guard(process: subprocess.Popen[bytes]) -> None:
    """What the child forked would keep its socket open after its death."""
    while process.poll() is None and not is_near_memory_limit():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    _kill_group(process)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
