"""How columns fit a model's inputs, and which columns it then gives."""

import re
from collections.abc import Mapping
from dataclasses import replace

from headrace.pipeline.engines.examination.examples import is_realistic, through
from headrace.pipeline.engines.model import Model, Port
from headrace.pipeline.engines.verdict import Feeding, Output, Side, Verdict
from headrace.schemas.columns import ColumnType

_ROWS = re.compile(r"n|b|bs|rows|.*batch.*", re.IGNORECASE)


def fit(
    model: Model, columns: Mapping[str, ColumnType | None], refs: Mapping[str, str]
) -> tuple[dict[str, ColumnType], list[Feeding]]:
    """The types that it takes, and the ways in which they could be fed, the likeliest first.

    Raises `ValueError` on a mismatch.
    """
    takes = {name: columns[name] or _as_declared(port, name, model, refs[name]) for name, port in model.inputs.items()}
    labels = {name: _possible_rows(port) for name, port in model.inputs.items()}
    feedings, errors = [], []
    others = dict.fromkeys(label for own in labels.values() for label in own)
    for label in sorted(["", *others], key=lambda label: "batch" not in str(label).lower()):
        try:
            axes = {name: own[label] for name, own in labels.items() if label in own}
            feedings.append(_feeding(model, takes, refs, axes))
        except ValueError as error:
            errors.append(error)
    if not feedings:
        raise errors[0]
    return takes, feedings


def _possible_rows(port: Port) -> dict[object, int]:
    """By their names, the later dimensions that may hold its rows."""
    if port.shape and _ROWS.fullmatch(str(port.shape[0])):
        return {}
    sizes = list(enumerate(port.shape))[1:]
    return {
        size or (at,): at
        for at, size in sizes
        if not isinstance(size, int) or (size == 1 and not isinstance(port.shape[0], int))
    }


def _feeding(model: Model, takes: Mapping[str, ColumnType], refs: Mapping[str, str], axes: dict[str, int]) -> Feeding:
    settings, scalars, sizes = [], [], set()
    for name, kind in takes.items():
        port, axis = model.inputs[name], axes.get(name, 0)
        port = Port(port.dtype, (*port.shape[axis : axis + 1], *port.shape[:axis], *port.shape[axis + 1 :]))
        if kind.dtype == port.dtype == "str" and kind.varies:
            raise ValueError(f"a model takes a fixed number of texts for each row, but {refs[name]} is {kind}")
        if kind.dtype != port.dtype:
            fits = False
        elif fits := kind.shape == port.shape and not axis:
            settings.append(name)
        elif fits := not kind.shape and port.row_shape == (1,):
            scalars.append(name)
        else:
            pairs = zip(port.row_shape, kind.shape, strict=False)
            fits = len(kind.shape) == len(port.shape) - 1 and all(want in (got, -1) for want, got in pairs)
        if not fits:
            hint = "; the model's first dimension is for rows" if len(kind.shape) == len(port.shape) else ""
            raise ValueError(f'model "{model.name}" takes "{name}" as {port}, but {refs[name]} is {kind}{hint}')
        if name not in settings and isinstance(port.shape[0], int):
            sizes.add(port.shape[0])
    if len(sizes) > 1:
        raise ValueError(f'the inputs of model "{model.name}" have differing batch sizes: {sorted(sizes)}')
    return Feeding(tuple(settings), tuple(scalars), axes, next(iter(sizes), None))


def trusted(model: Model, takes: Mapping[str, ColumnType], sides: tuple[Side, ...], needs_mask: bool) -> Verdict:
    """For the graph of a tensor op, which is as it declares."""
    varying = [kind for kind in takes.values() if kind.varies]
    masked = len({kind.lengths for kind in varying}) == 1 and any(kind.is_mask for kind in varying)
    sides = sides if masked or not needs_mask else ()
    outputs = model.outputs.items()
    return Verdict({name: Output(port.row_shape, -1 in port.row_shape, sides=sides) for name, port in outputs})


def given(model: Model, takes: Mapping[str, ColumnType], verdict: Verdict, node: str) -> dict[str, ColumnType]:
    """`model` has rows first."""
    gives, realistic = {}, all(map(is_realistic, takes.values()))
    for name, output in verdict.outputs.items():
        kind = ColumnType(model.outputs[name].dtype, output.shape)
        if output.keeps_length:
            source = next(one for one in takes.values() if one.varies)
            limit = min(filter(None, (source.max_length, model.max_length, verdict.longest)), default=None)
            kind = replace(kind, lengths=source.lengths, max_length=limit)
        elif kind.varies:
            kind = replace(kind, lengths=f"{node}.{name}")
        if realistic and kind.numeric and (output.keeps_length or not kind.varies):
            kind = replace(kind, examples=through(model, takes, name))
        gives[name] = kind
    return gives


def _as_declared(port: Port, name: str, model: Model, ref: str) -> ColumnType:
    if port.row_shape.count(-1) > 1:
        raise ValueError(
            f'"{name}" of model "{model.name}" has several sizes that vary, so the op that makes '
            f"{ref} must declare its output_types"
        )
    return ColumnType(port.dtype, port.row_shape, lengths=ref)
