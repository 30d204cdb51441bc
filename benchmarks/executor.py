"""What the executor itself costs: a node that does nothing, and two that wait side by side.

Usage: python -m benchmarks.executor
"""

import statistics
import time

import numpy as np

from headrace.pipeline import Op, register
from headrace.pipeline.running.executor import Executor, PoolSpec
from headrace.schemas.service.service import Service


@register("nothing")
class Nothing(Op):
    def process(self, batch):
        return {"y": batch["x"]}


@register("wait")
class Wait(Op):
    def process(self, batch):
        time.sleep(0.05)
        return {"y": batch["x"]}


def median_s(nodes, rows, runs):
    """Of a batch, from its submission to its outcome, with the worker's settings."""
    workflow = {
        "inputs": {"x": {"dtype": "float32", "shape": [32]}},
        "nodes": nodes,
        "outputs": {"y": f"{max(nodes)}.y"},
    }
    service, columns = Service.from_dict({"name": "s", "workflows": {"w": workflow}}), {"x": np.zeros((rows, 32), "f4")}
    times = []
    with Executor(service, {"w": PoolSpec(["w"])}, "onnxruntime", control_rows=True) as executor:
        for _ in range(runs):
            began = time.perf_counter()
            executor.submit("w", columns, rows).result()
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def line(count):
    return {
        f"n{at:02}": {"op": "nothing", "reads": {"x": f"n{at - 1:02}.y" if at else "request.x"}} for at in range(count)
    }


if __name__ == "__main__":
    for rows in (1, 4096):
        rounds = [(median_s(line(51), rows, 200) - median_s(line(1), rows, 200)) / 50 * 1e6 for _ in range(9)]
        spread = f"{statistics.median(rounds):.1f} µs a batch ({min(rounds):.1f} to {max(rounds):.1f})"
        print(f"A node that does nothing, in a line of them, on {rows:,} rows: {spread}")
    both = median_s({name: {"op": "wait", "reads": "request"} for name in "ab"}, 1, 20)
    print(f"Two independent 50 ms nodes: {both * 1e3:.1f} ms")
