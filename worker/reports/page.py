"""The report: its data, and the one HTML file that holds it with its script and style."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from headrace.pipeline.planning.dag import REQUEST, Dag
from headrace.pipeline.planning.drawing import Sketch
from headrace.schemas.service.service import Service
from headrace.worker.reports import findings
from headrace.worker.reports.batches import TimedBatch
from headrace.worker.reports.differences import Differences
from headrace.worker.reports.summary import VariantSummary, grouped, summarise, traffic_of
from headrace.worker.reports.trace import trace_of
from headrace.worker.reports.watch import Sighting

#: These two bound the page's size. The figures cover the whole window regardless.
ID_BYTES = 4 << 20
_SLICES = 30_000
_SLOWEST = 3
_BINS, _MOMENTS = 48, 40
_SCRIPTS = ("elements", "charts", "dag", "timeline", "tables", "page")


def endpoint_data(service: Service, seen: Sighting, shadows: Sequence[Differences]) -> dict[str, Any]:
    variants = summarise(seen)
    served = grouped((one for one in seen.batches if one.was_served), attrgetter("variant"))
    slowest = [one for own in served.values() for one in sorted(own, key=attrgetter("latency_ns"))[-_SLOWEST:]]
    drawn = _drawn(seen.batches, slowest)
    return {
        "name": seen.endpoint.name,
        "coverage": findings.coverage(seen),
        "caveats": list(findings.caveats(seen)),
        "causes": list(findings.causes(seen, variants)),
        "comparisons": list(findings.comparisons(variants, shadows)),
        "window": seen.window,
        "variants": variants,
        "graphs": [graph for variant in variants for graph in _graphs(service, variant)],
        "histograms": {kind: _histograms(served, f"{kind}_ns") for kind in ("latency", "queue", "run") if served},
        "moments": {name: _moments(seen, own) for name, own in grouped(seen.batches, attrgetter("variant")).items()},
        "shadows": shadows,
        "slowest": [one.name for one in sorted(slowest, key=attrgetter("latency_ns"), reverse=True)],
        "batches": [_batch(one) for one in drawn],
        "trace": trace_of(drawn),
    }


def render(service: Service, endpoints: Sequence[dict[str, Any]]) -> str:
    assets = files("headrace.worker") / "data" / "report"
    script = "\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    data = msgspec.json.encode({"service": service.name, "latency": findings.LATENCY, "endpoints": endpoints})
    parts = {
        "style": (assets / "page.css").read_text("utf-8"),
        "script": script,
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, nothing in the data can end its element.
        "data": data.decode().replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], (assets / "page.html").read_text("utf-8"))


def _drawn(batches: Sequence[TimedBatch], slowest: Sequence[TimedBatch]) -> list[TimedBatch]:
    """Those that were asked for, the slowest, and then the newest that fit."""
    chosen = {one.name: one for one in slowest}
    for candidates in (filter(attrgetter("sought"), reversed(batches)), reversed(batches)):
        room = _SLICES
        for batch in candidates:
            chosen[batch.name] = batch
            if (room := room - 1 - len(batch.ops)) <= 0:
                break
    return sorted(chosen.values(), key=attrgetter("start_ns"))


def _batch(batch: TimedBatch) -> dict[str, Any]:
    facts = ("name", "variant", "worker", "written_ms", "requests", "rows", "queue_ns", "run_ns")
    return {name: getattr(batch, name) for name in facts} | {"ids": batch.ids()}


def _graphs(service: Service, variant: VariantSummary) -> Iterator[dict[str, Any]]:
    for workflow, nodes in grouped(variant.nodes, attrgetter("workflow")).items():
        spec, graph = service.file.workflows.get(workflow), {"variant": variant.name, "workflow": workflow}
        if spec and all(node.name in spec.nodes for node in nodes):
            stages = Dag(spec, service.source, ("workflows", workflow)).stages
            sketch = Sketch(workflow, spec, stages, {}, None)
            *_, result = sketch.boxes
            boxes = [[(name, *sketch.boxes[name]) for name in stage] for stage in ([REQUEST], *stages, [result])]
            yield graph | {"stages": boxes, "edges": list(sketch.arrows())}
        else:
            by_stage = grouped(nodes, attrgetter("stage")).values()
            yield graph | {"stages": [[(one.name, one.name, one.op) for one in own] for own in by_stage], "edges": None}


def _histograms(served: dict[str, list[TimedBatch]], measure: str) -> dict[str, Any]:
    """Requests by the logarithm of their time, in bins that the variants share. Under 1 µs counts as 1 µs."""
    logs = {name: np.log10([float(max(getattr(one, measure), 1000)) for one in own]) for name, own in served.items()}
    span = min(one.min() for one in logs.values()) - 0.1, max(one.max() for one in logs.values()) + 0.1
    counts = {
        name: np.histogram(logs[name], _BINS, span, weights=[one.requests for one in own])[0].tolist()
        for name, own in served.items()
    }
    return {"low": float(span[0]), "high": float(span[1]), "counts": counts}


def _moments(seen: Sighting, batches: Sequence[TimedBatch]) -> list[tuple[float, float | None]]:
    """The rate and the p99 in each of some equal parts of the window."""
    window, count = seen.window, min(_MOMENTS, max(1, len(seen.batches) // 10))
    parts = grouped(batches, lambda one: min(count - 1, int((one.written_ms - window.start_ms) * count / window.ms)))
    moments = (traffic_of("", parts.get(at, []), window.seconds / count) for at in range(count))
    return [(one.per_second, one.latency.p99 if one.latency else None) for one in moments]
