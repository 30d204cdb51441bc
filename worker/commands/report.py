"""`headrace report`"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from headrace.producers.kafka.cluster import open_cluster
from headrace.schemas.errors import ServiceError
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import read_time
from headrace.worker.commands.calling import run_on_kafka
from headrace.worker.reports.batches import Batches
from headrace.worker.reports.page import ID_BYTES, endpoint_data, render
from headrace.worker.reports.shadows import compare_shadow
from headrace.worker.reports.terminal import printable
from headrace.worker.reports.watch import View, choose_endpoints, open_watch


def report(
    file: Path,
    endpoint: str | None,
    out: Path,
    trace: Path | None,
    last: int,
    until: str | None,
    max_mb: int,
    ids: Sequence[str],
) -> None:
    service = Service.from_file(file, for_client=True)
    for option, path in (("--out", out), ("--trace", trace)):
        with suppress(OSError):
            if path and path.samefile(file):
                raise ServiceError(f"{option} {path} would overwrite the service file; name another path")
    endpoints = choose_endpoints(service, endpoint)
    if not any(one.topics.timings for one in endpoints):
        message = "timings are switched off (topics.timings: false), and a report is made from them"
        raise service.source.error(("endpoints", endpoints[0].name, "topics", "timings"), message)
    if trace and len(endpoints) > 1:
        raise ServiceError(f"--trace is for one endpoint; name one of {', '.join(service.endpoints)}")
    try:
        until_ms = max(0, int(read_time(until).timestamp() * 1000)) if until else None
    except ValueError as error:
        raise ServiceError(f"--until: {error}") from None
    pages = run_on_kafka(_read(service, endpoints, View(last * 1000, max_mb << 20, until_ms), ids))
    for page in pages:
        said = [f"{subject}: {sentence}" for subject, sentence in (*page["causes"], *page["comparisons"])]
        print(f"endpoint {page['name']}", *map(printable, [page["coverage"], *page["caveats"], *said]), sep="\n  ")
    for name in sorted(set(ids).difference(*(batch["ids"] for page in pages for batch in page["batches"]))):
        print(printable(f'no batch in this window lists the request "{name}"'))
    _write(out, render(service, pages).encode())
    if trace:
        _write(trace, msgspec.json.encode(pages[0]["trace"]))


async def _read(
    service: Service, endpoints: Sequence[Endpoint], scope: View, ids: Sequence[str]
) -> list[dict[str, Any]]:
    pages = []
    async with open_cluster(service) as cluster:
        for endpoint in endpoints:
            batches = Batches(service.name, endpoint.name, ID_BYTES, ids)
            async with open_watch(service, cluster, endpoint, scope, batches) as watch:
                seen = await watch.look()
            shadows = endpoint.shadows if seen.batches else ()
            differences = [await compare_shadow(service, cluster, seen, one, scope.until_ms) for one in shadows]
            pages.append(endpoint_data(service, seen, differences))
    return pages


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise ServiceError(f"can't write {path}: {error.strerror}") from None
    print(f"wrote {path}")
