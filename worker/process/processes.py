"""Several workers under one command. Each is a member of the group, and they start, answer probes and end as one."""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple, Self

import structlog
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from headrace.pipeline.cores import CORES_VARIABLE, cpu_count
from headrace.worker.monitoring.http import listen, serve_http
from headrace.worker.process.orphans import end_with_parent

log = structlog.get_logger(__name__)

_PLACE_VARIABLE = "HEADRACE_PROCESS"
_RAYON_VARIABLE = "RAYON_NUM_THREADS"
_ANSWER_TIMEOUT_S = 5
_BAD_USAGE = 2


class Place(NamedTuple):
    """What a worker is told by the command that started it."""

    number: int
    of: int
    #: A listening socket, for its probes and metrics.
    descriptor: int

    @classmethod
    def of_this_process(cls) -> Self | None:
        if not (text := os.environ.pop(_PLACE_VARIABLE, "")):
            return None
        end_with_parent(signal.SIGTERM)
        return cls(*map(int, text.split()))


def supervise(count: int, http: str | None, all_must_finish: bool) -> int:
    """Run this process's own command `count` times over. When one ends, the rest are drained. Returns a status."""
    workers: dict[int, subprocess.Popen[bytes]] = {}
    together, is_stopping = _Together(), False

    def pass_on(number: int, _: object = None) -> None:
        nonlocal is_stopping
        is_stopping |= number != signal.SIGHUP
        # `send_signal` might collect a worker that has ended, and the loop below would then never hear of that.
        for pid in list(workers):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM if number == signal.SIGINT else number)

    rayon = os.environ.get(_RAYON_VARIABLE, "")
    cores = {CORES_VARIABLE: cpu_count(), _RAYON_VARIABLE: (rayon.isdecimal() and int(rayon)) or cpu_count()}
    shares = {name: str(math.ceil(own / count)) for name, own in cores.items()}
    with ExitStack() as stack:
        outer = stack.enter_context(listen(http)) if http else None
        # The workers inherit this, so a terminal's Ctrl-C can't break into their imports.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in range(count):
            with listen("127.0.0.1:0") as listener:
                own = {_PLACE_VARIABLE: f"{number} {count} {listener.fileno()}"}
                command = [sys.executable, *sys.orig_argv[1:]]
                worker = subprocess.Popen(command, env=os.environ | shares | own, pass_fds=[listener.fileno()])
                workers[worker.pid], together.members[worker.pid] = worker, (number, listener.getsockname()[1])
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, pass_on)
        if outer:
            log.info("serving health", port=stack.enter_context(serve_http(outer, together.answer)))
        failure = 0
        while workers:
            # As a container's first process it is also given orphans to collect.
            pid, status = os.wait()
            if workers.pop(pid, None):
                code = os.waitstatus_to_exitcode(status)
                # One that is stopped before it handles signals has nothing to drain.
                code = int(all_must_finish) if is_stopping and code == -signal.SIGTERM else code
                if code and not failure:
                    log.error("a worker failed; stopping the others", process=together.members[pid][0], status=code)
                    failure = _BAD_USAGE if code == _BAD_USAGE else 1
                if all_must_finish and not failure and workers:
                    del together.members[pid]
                elif not is_stopping:
                    pass_on(signal.SIGTERM)
    return failure


class _Together:
    def __init__(self) -> None:
        #: By process id, each worker's number and port.
        self.members: dict[int, tuple[int, int]] = {}

    def answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        """A probe passes only if it does for every worker."""
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self)
        answers = [_ask(port, path) for _, port in list(self.members.values())]
        return max(answers, key=lambda answer: answer[0])

    def collect(self) -> Iterator[Metric]:
        """Each worker's series, with a `process` label."""
        families: dict[str, Metric] = {}
        for number, port in list(self.members.values()):
            status, text = _ask(port, "/metrics")
            for family in text_string_to_metric_families(text.decode()) if status == HTTPStatus.OK else ():
                samples = [one._replace(labels=one.labels | {"process": str(number)}) for one in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples.extend(samples)
        return iter(families.values())


def _ask(port: int, path: str) -> tuple[HTTPStatus, bytes]:
    connection = HTTPConnection("127.0.0.1", port, timeout=_ANSWER_TIMEOUT_S)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return HTTPStatus(response.status), response.read()
    except (OSError, HTTPException):
        return HTTPStatus.SERVICE_UNAVAILABLE, b"a worker process does not answer\n"
    finally:
        connection.close()
