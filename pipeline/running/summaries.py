"""What a traced request is told of each node's outputs. It is made from that request's rows alone."""

from typing import Any

import msgspec
import numpy as np

from headrace.pipeline.op import Op
from headrace.pipeline.planning.plan import Task
from headrace.pipeline.running.rows import RowSet
from headrace.pipeline.running.steps import HostStep, Step
from headrace.schemas.columns import Columns, take, type_of

_MAX_BYTES = 16 << 10


def summarise(task: Task, step: Step | None, rows: RowSet, made: Columns, span: range) -> dict[str, Any]:
    own = np.arange(*rows.owners.searchsorted([span.start, span.stop]))
    if not len(own):
        return {}
    if isinstance(step, HostStep) and type(step.op).summarize is not Op.summarize:
        return {task.names[0]: _custom(step.op, {name: take(made[name], own) for name in step.node.outputs})}
    return {
        vertex.name: {
            name: {"dtype": kind.dtype, "shape": [len(own), *kind.shape]}
            for name, declared in vertex.node.outputs.items()
            for kind in [declared or type_of(take(made[name], own))]
        }
        for vertex in task.vertices
        if vertex.node
    }


def _custom(op: Op[Any], outputs: Columns) -> Any:
    """A summary that fails must not fail its request."""
    try:
        encoded = msgspec.json.encode(op.summarize(outputs), enc_hook=lambda array: array.tolist())
        if len(encoded) > _MAX_BYTES:
            return {"error": f"the summary is over {_MAX_BYTES:,} bytes"}
        msgspec.msgpack.encode(summary := msgspec.json.decode(encoded))
    except Exception as error:
        return {"error": f"summarize failed: {type(error).__name__}"}
    return summary
