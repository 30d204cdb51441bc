"""Timings as docs/messages.md describes them, made with nothing of Headrace's."""

import json
import re

import msgpack

MS = 1_000_000
#: 2024-01-01 00:00 UTC, in milliseconds.
START = 1_704_067_200_000


def op(name, start_ms, end_ms, stage=0, rows=1, **more):
    times = {"start_ns": round(start_ms * 1000) * 1000, "end_ns": round(end_ms * 1000) * 1000}
    return {"name": name, "op": "scale", "stage": stage, "rows": rows, **times, **more}


def timings(service, batch, ids, at=START, queue_ms=1, run_ms=2, **fields):
    """A Kafka record for a batch that ended at `at`."""
    value = {
        "batch": batch,
        "service": service,
        "endpoint": "main",
        "variant": "stable",
        "workflow": "double",
        "worker": "w1",
        "ids": list(ids),
        "rows": len(ids),
        "queue_ns": round(queue_ms * MS),
        "stages": [],
        "ops": [op("scaled", at - run_ms, at, rows=len(ids))],
    }
    return {"value": msgpack.packb(value | fields), "timestamp": at}


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page.read_text(), re.DOTALL)[1])
