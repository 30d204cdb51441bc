"""Which nodes of a graph may run in fp16. One that is not known to be safe there stays in float32."""

from collections.abc import Collection, Mapping

import onnx

from headrace.pipeline.engines import onnx_graph

LARGEST = 65_504.0
# Requests will reach values that the examples did not.
_HEADROOM = 4
# Below this, fp16 loses digits.
_SMALLEST = 2.0**-14
# These gain nothing from fp16 themselves, and take it where their input has it. Powers, roots, sums and the like are
# not here: they are what overflows, or what turns an overflow into a finite, wrong number. TensorRT computes the
# statistics of a normalisation in float32 anyway.
_FOLLOWERS = frozenset(
    """Add Sub Mul Div Neg Abs Max Min Clip Where IsNaN Softmax Relu LeakyRelu PRelu Gelu Erf Tanh Sigmoid HardSigmoid
    HardSwish LayerNormalization BatchNormalization InstanceNormalization GroupNormalization MaxPool AveragePool
    GlobalAveragePool Identity Reshape Transpose Flatten Squeeze Unsqueeze Expand Concat Split Slice Pad Gather
    Shape""".split()  # noqa: SIM905
)


def choose(
    graph: onnx.GraphProto, floats: Collection[str], others: Collection[str], peaks: Mapping[str, float]
) -> list[int]:
    """Their places in the graph. `peaks` has the largest magnitude that each of the `floats` reached.

    fp16 starts at a heavy operator or a table of vectors. So what follows a model's input, or its author's own cast to
    float32, stays in float32 up to the next of those.
    """
    varying = onnx_graph.downstream(graph, (info.name for info in onnx_graph.inputs_of(graph)))
    angles, halves, chosen = _angles(graph, floats), set[str](), []
    for at, node in enumerate(graph.node):
        tensors = [name for name in (*node.input, *node.output) if name and name not in others]
        if node.domain not in ("", "ai.onnx") or not tensors or not all(name in floats for name in tensors):
            continue
        if not all(peaks[name] == 0 or _SMALLEST <= peaks[name] <= LARGEST / _HEADROOM for name in tensors):
            continue
        activations = [name for name in node.input if name in floats and name in varying]
        if node.op_type in onnx_graph.HEAVY or (node.op_type == "Gather" and not activations):
            takes_it = node.output[0] in varying and angles.isdisjoint(node.output)
        elif node.op_type in ("Mul", "Div"):
            squares_or_divides = len(set(activations)) < len(activations) or (
                node.op_type == "Div" and node.input[1] in varying
            )
            takes_it = bool(activations) and halves.issuperset(activations) and not squares_or_divides
        else:
            takes_it = node.op_type in _FOLLOWERS and not halves.isdisjoint(activations)
        if takes_it:
            chosen.append(at)
            halves.update(node.output)
    return chosen


def _angles(graph: onnx.GraphProto, floats: Collection[str]) -> set[str]:
    """What a sine or cosine is taken of, back to the nearest heavy operator. In fp16, 1000.2 is 1000."""
    found = set[str]()
    for node in reversed(graph.node):
        if node.op_type in ("Sin", "Cos") or (
            node.op_type not in onnx_graph.HEAVY and not found.isdisjoint(node.output)
        ):
            found.update(name for name in node.input if name in floats)
    return found
