"""Whether a model stays right in fp16, found on the reference backend. It needs no GPU."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from msgspec import Struct

from headrace.pipeline.engines import onnx_graph
from headrace.pipeline.engines.cache import Cache
from headrace.pipeline.engines.distance import distance
from headrace.pipeline.engines.examination.examples import DISTINCT, Row, example_rows, is_realistic, stacked
from headrace.pipeline.engines.examination.trials import lengths_to_try
from headrace.pipeline.engines.fp16 import choice, conversion
from headrace.pipeline.engines.model import Model, Run
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.sessions import open_reference
from headrace.pipeline.engines.verdict import Verdict
from headrace.schemas.columns import ColumnType
from headrace.schemas.errors import HeadraceError

# Part of every key. Raise it when a change in this package changes what is found.
_METHOD = 2
_USUAL_LENGTH = 40
_SCALES = [4**power for power in range(1, 17)]
_ALIKE = 0.02


class Half(Struct, frozen=True):
    """A model in fp16."""

    #: The places in its graph of the nodes that run in fp16.
    nodes: tuple[int, ...]
    #: The largest magnitude in any of their tensors.
    peak: float
    #: Of each output, with every such tensor rounded to fp16. None stands for NaN or infinity.
    errors: dict[str, float | None]
    #: For inputs with no realistic examples, the largest magnitude that was seen to be safe.
    limits: dict[str, float]


def judge_half(model: Model, takes: Mapping[str, ColumnType], verdict: Verdict, cache: Cache) -> Half:
    """`model` has rows first. Raises `ValueError` where it can't be judged."""
    assert isinstance(model, OnnxModel)
    types = {name: vars(kind) | {"lengths": ""} for name, kind in takes.items()}
    return cache.finding(
        model.name,
        [_METHOD, model.digest, types, verdict, lengths_to_try(model, takes)],
        Half,
        lambda: _judge(model, takes, verdict),
    )


def in_half_precision(model: OnnxModel, half: Half) -> bytes:
    proto = model.proto()
    conversion.soften_masks(proto.graph)
    floats, _ = conversion.float_tensors(proto)
    onnx.load_external_data_for_model(proto, str(model.folder))
    conversion.convert(proto, set(half.nodes), floats)
    try:
        content: bytes = proto.SerializeToString()
    except (ValueError, EncodeError):
        raise HeadraceError(
            f'model "{model.name}" is over 2 GB in fp16; export it in fp16, or remove precision'
        ) from None
    return content


def _judge(model: OnnxModel, takes: Mapping[str, ColumnType], verdict: Verdict) -> Half:
    proto = model.proto()
    values = onnx_graph.from_values(proto.graph)
    scores = {name: onnx_graph.scores_behind(proto.graph, name, values) for name in verdict.outputs}
    hidden = {one for own in scores.values() for one in own} - {info.name for info in proto.graph.output}
    pieces, exact = _examples(model, _open_showing(proto, hidden, model), takes, verdict)
    conversion.soften_masks(proto.graph)
    floats, others = conversion.float_tensors(proto)
    measure = _open_measuring(proto, floats, model)
    peaks = _peaks(measure, pieces, floats)
    nodes = choice.choose(proto.graph, floats, others, peaks)
    chosen = [proto.graph.node[at] for at in nodes]
    halves = {name for node in chosen for name in (*node.input, *node.output) if name in floats}
    ids = verdict.ids.inputs if verdict.ids else ()
    unknown = [name for name, kind in takes.items() if not (is_realistic(kind) or kind.bound or kind.dtype == "bool")]
    found = {name: _limit(measure, pieces[:2], name, halves) for name in unknown if halves and name not in ids}
    limits = {name: limit for name, limit in found.items() if limit}
    del measure
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
    conversion.convert(proto, set(nodes), floats, emulated=True)
    rounded = list(map(_open_showing(proto, (), model), pieces[: len(exact)]))
    errors = {name: _error(name, own, rounded, exact) for name, own in scores.items()}
    finite = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    return Half(tuple(nodes), max(map(peaks.__getitem__, halves), default=0.0), finite, limits)


def _open_showing(proto: onnx.ModelProto, tensors: Collection[str], model: OnnxModel) -> Run:
    outputs = proto.graph.output
    outputs.extend(onnx.ValueInfoProto(name=name) for name in tensors)
    content = proto.SerializeToString()
    onnx_graph.remove_named(outputs, tensors)
    return open_reference(content, model.folder, as_written=True)


def _examples(
    model: OnnxModel, run: Run, takes: Mapping[str, ColumnType], verdict: Verdict
) -> tuple[list[Row], list[Row]]:
    """Pieces of one row each, and the model's outputs for them. Padded pieces follow, which have no outputs."""
    lengths = [
        one for one in lengths_to_try(model, takes) if verdict.shortest <= (one or 1) <= (verdict.longest or math.inf)
    ]
    usual = min(lengths, key=lambda length: abs(length - _USUAL_LENGTH))
    rows = example_rows(takes, [usual] * DISTINCT + lengths[1:], verdict.style, verdict.feeding.settings)
    pieces, outputs, problem = [], [], None
    for piece in (stacked(takes, [row]) for row in rows):
        try:
            outputs.append(run(piece))
            pieces.append(piece)
        except ValueError as error:
            problem = error
    if not pieces:
        raise ValueError(f"fp16 can't be judged, as it fails on every example row; remove precision: fp16 ({problem})")
    sides = {side for output in verdict.outputs.values() for side in output.sides}
    longer = next((length for length in lengths if length > usual), usual)
    return [*pieces, *(stacked(takes, rows[:1], longer, side) for side in sorted(sides))], outputs


def _open_measuring(proto: onnx.ModelProto, floats: Collection[str], model: OnnxModel) -> Run:
    """It runs the graph, and gives the largest magnitude in each of the `floats`."""
    weights = {
        tensor.name: np.abs(onnx.numpy_helper.to_array(copy(tensor), str(model.folder))).max(initial=0)
        for tensor in proto.graph.initializer
        if tensor.name in floats
    }
    measuring = copy(proto)
    graph = measuring.graph
    del graph.output[:], graph.node[:]

    def measure(names: Iterable[str]) -> None:
        for name in (name for name in names if name in floats and name not in weights):
            graph.node.append(onnx.helper.make_node("Abs", [name], [f"{name}/size"]))
            graph.node.append(onnx.helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/peak"], keepdims=0))
            graph.output.append(onnx.ValueInfoProto(name=f"{name}/peak"))

    # Each tensor is measured as soon as it is made, so that they are not all in memory at once.
    measure(info.name for info in graph.input)
    for node in proto.graph.node:
        graph.node.append(node)
        measure(node.output)
    run = open_reference(measuring.SerializeToString(), model.folder, as_written=True)
    return lambda inputs: weights | {name.removesuffix("/peak"): peak for name, peak in run(inputs).items()}


def _peaks(measure: Run, pieces: Sequence[Row], names: Collection[str]) -> dict[str, float]:
    made = list(map(measure, pieces))
    return {name: float(np.max([one[name] for one in made], initial=0)) for name in names}


def _limit(measure: Run, pieces: Sequence[Row], name: str, halves: Collection[str]) -> float | None:
    """Nothing says how large this input will be, so it is scaled up until a tensor would overflow, if any ever does."""
    peak, safe = max(float(np.abs(piece[name]).max()) for piece in pieces), 1
    dtype = pieces[0][name].dtype
    most = float(np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max)
    for scale in (one for one in _SCALES if one * peak <= most):
        larger = [piece | {name: np.asarray(piece[name] * dtype.type(scale))} for piece in pieces]
        try:
            if not all(found <= choice.LARGEST for found in _peaks(measure, larger, halves).values()):
                return safe * peak
        except ValueError:
            # It is a length or the like, and the model refuses one that large by itself.
            break
        safe = scale
    return None


def _error(name: str, scores: Sequence[str], rounded: Sequence[Row], exact: Sequence[Row]) -> float:
    """An output that is the same for every example shows nothing, so the scores behind it are measured too."""
    values = [one[name] for one in exact]
    is_decided = values[0].dtype.kind != "f" or distance(values, values[:1] * len(values)) < _ALIKE
    names = [name, *(scores if is_decided else ())]
    return max(distance([one[own] for one in rounded], [one[own] for one in exact]) for own in names)
