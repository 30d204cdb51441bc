"""On any DAG, however it is batched, a row gets what a plain interpreter gives it alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.pipeline import ColumnType, Op, register
from headrace.pipeline.running.executor import Executor
from headrace.schemas.service.service import Service

MODULUS = 1009


@dataclass(frozen=True)
class Config:
    salt: int


@register("random_mix")
class Mix(Op[Config]):
    """Rejects some rows, raises on others, adds 1 to an input named `own`, and reuses its buffer."""

    outputs = ("y", "odd")

    def output_types(self, inputs, resources):
        return {"y": ColumnType("float64"), "odd": ColumnType("bool")}

    def setup(self, resources):
        self.buffer = np.zeros(1000)

    def process(self, batch):
        y = self.buffer[: batch.rows]
        y[:] = (sum(batch.values()) * 7 + self.config.salt) // 1 % MODULUS
        if "own" in batch:
            batch["own"][:] += 1
        batch.reject(y % 23 == 0, "rejected")
        if (y % 29 == 1).any():
            raise ValueError
        return {"y": y, "odd": y % 2 == 1}


@register("random_async_mix")
class AsyncMix(Mix):
    async def process(self, batch):
        return super().process(batch)


@st.composite
def workflows(draw):
    nodes, always, values, flags, readers = {}, {"request"}, ["request.x"], [], {}

    def source():
        refs = draw(st.lists(st.sampled_from(values), min_size=1, max_size=2, unique=True))
        for ref in refs:
            readers.setdefault(ref, []).append(name)
        return refs if len(refs) > 1 else refs[0]

    for name in map("n{}".format, range(draw(st.integers(1, 7)))):
        kind = draw(st.sampled_from(["random_mix", "random_mix", "random_async_mix", "weighted_average", "mutator"]))
        node = {"op": kind.replace("mutator", "random_mix"), "reads": {"a": source(), "b": source()}}
        if kind != "weighted_average":
            node["config"] = {"salt": draw(st.integers(0, 100))}
        if flags and draw(st.booleans()):
            node["when"] = draw(st.sampled_from(flags))
        if kind == "mutator" and (free := [ref for ref in values if name not in readers.get(ref, ())]):
            node["mutates"] = {"own": (ref := draw(st.sampled_from(free)))}
            readers.setdefault(ref, []).append(name)
        # Whoever shares a column with a writer follows the others that take it.
        written = {one["mutates"]["own"] for one in [*nodes.values(), node] if "mutates" in one}
        node["after"] = sorted({one for ref in written if name in readers[ref] for one in readers[ref]} - {name})
        nodes[name] = node
        lasts = [
            refs if isinstance(refs, str) else refs[-1]
            for refs in [*node["reads"].values(), *node.get("mutates", {}).values()]
        ]
        if "when" not in node and always >= {ref.split(".")[0] for ref in [*lasts, *node["after"]]}:
            always.add(name)
        values.append(f"{name}.y")
        flags += [f"{name}.odd"] * (kind != "weighted_average")
    usable = [ref for ref in values if ref not in written]
    lasts = ["request.z", *(ref for ref in usable if ref.split(".")[0] in always)]
    outputs = {
        key: [*draw(st.lists(st.sampled_from([*usable, "request.z"]), max_size=2)), draw(st.sampled_from(lasts))]
        for key in "pq"
    }
    return {
        "inputs": {"x": "float64", "z": "float64"},
        "nodes": nodes,
        "outputs": outputs,
        "parallel": draw(st.booleans()),
    }


def interpret(workflow, x):
    """The row's outputs, or every (node, code) with which it could fail first."""
    known, ran, failures, spoilt = {"request.x": x, "request.z": -x}, {"request"}, set(), set()
    for name, node in workflow["nodes"].items():
        edges = {
            key: [refs] if isinstance(refs, str) else refs
            for key, refs in (node["reads"] | node.get("mutates", {})).items()
        }
        if spoilt & {
            ref.split(".")[0]
            for ref in [*(one for refs in edges.values() for one in refs), *node["after"], node.get("when", "")]
        }:
            spoilt.add(name)
        elif (
            all(refs[-1] in known for refs in edges.values())
            and ran >= set(node["after"])
            and known.get(node.get("when"), "when" not in node)
        ):
            total = sum(next(known[ref] for ref in refs if ref in known) for refs in edges.values())
            y = (total * 7 + node["config"]["salt"]) // 1 % MODULUS if "config" in node else total / 2
            if "config" in node and (y % 23 == 0 or y % 29 == 1):
                failures.add((name, "bad_request" if y % 23 == 0 else "op_failed"))
                spoilt.add(name)
                continue
            if "own" in edges:
                known[edges["own"][0]] += 1
            known |= {f"{name}.y": y, f"{name}.odd": y % 2 == 1}
            ran.add(name)
    return failures or {
        key: next(known[ref] for ref in refs if ref in known) for key, refs in workflow["outputs"].items()
    }


def fates(executor, xs, plan=None):
    outcome = executor.submit("w", {"x": np.array(xs, float), "z": -np.array(xs, float)}, len(xs), plan).result()
    found = {row: (failure.op, failure.code) for row, failure in outcome.failures.items()}
    for at, row in enumerate(outcome.rows.tolist()):
        found[row] = {key: column[at] for key, column in outcome.columns.items()}
    return [found[row] for row in range(len(xs))]


@settings(max_examples=120)
@given(workflows(), st.lists(st.lists(st.integers(0, 500), min_size=1, max_size=25), min_size=1, max_size=4))
def test_each_row_gets_what_it_gets_alone(workflow, batches):
    service = Service.from_dict({"name": "s", "workflows": {"w": workflow}})
    with Executor.of_workflow(service, "w", "onnxruntime") as executor, ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda xs: fates(executor, xs), batches))
        for xs, got in zip(batches, together, strict=True):
            assert got == [fates(executor, [x])[0] for x in xs]
            for x, fate, pruned in zip(xs, got, fates(executor, xs, executor.plans["w"].pruned(["p"])), strict=True):
                expected = interpret(workflow, x)
                assert (
                    fate in expected
                    if isinstance(expected, set)
                    else (fate, pruned) == (expected, {"p": expected["p"]})
                )
