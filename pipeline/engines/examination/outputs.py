"""From a model's trials to what one output is, and in which ways it stays right. Right is a row's answer alone."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from headrace.pipeline.engines.distance import distance
from headrace.pipeline.engines.examination.examples import is_realistic
from headrace.pipeline.engines.examination.trials import Together, Trials
from headrace.pipeline.engines.verdict import Output, Side
from headrace.schemas.columns import Array


def judge(name: str, trials: Trials) -> Output:
    """Raises `ValueError` where no way of serving it is right."""
    output = replace(_as_listed(name, _form(name, trials), trials), finite=is_finite(trials.usual[0].outputs[name]))
    if trials.model.outputs[name].dtype == "str" and (len(output.shape) > 1 or output.keeps_length):
        raise ValueError(f'"{name}" has texts in the shape {list(output.shape)}, and a row holds one or a list of them')
    forms = {name: output} | _forms_of_scores(name, trials)
    if because := _why_alone(name, forms, trials):
        if trials.feeding.fills or trials.model.least_rows > 1:
            raise ValueError(f"{because}, and the model can't run one row alone; export it so that it can")
        return replace(output, batches=False, because=because)
    if not trials.usual[0].length:
        return output
    if because := _why_unpadded(name, output, trials):
        return replace(output, because=because)
    sides: tuple[Side, ...] = ("right", "left")
    if any(kind.pads_left for kind in trials.takes.values()):
        sides = sides[::-1]
    sides = tuple(side for side in sides if _all_agree(forms, trials, trials.padded(side), side))
    return replace(output, sides=sides, because="" if sides else f'padding on either side changes "{name}"')


def is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _as_listed(name: str, output: Output, trials: Trials) -> Output:
    """Every example may have had as many hits as the next, as when a detector reaches its cap."""
    is_list = name in trials.probed.hits or (name in trials.probed.selected and _rows_axis(name, trials) is None)
    if -1 in output.shape or not is_list or trials.feeding.fills or not (shape := trials.usual[0].outputs[name].shape):
        return output
    declared = trials.model.outputs[name].shape or (None,)
    varying = [at for at, size in enumerate(declared) if not isinstance(size, int)]
    if not varying:
        return output
    axis = varying[1] if varying[1:] and shape[varying[0]] == 1 < shape[varying[1]] else varying[0]
    sizes = tuple(-1 if at == axis else size for at, size in enumerate(shape))
    return Output(sizes[1:]) if sizes[0] == 1 else Output(sizes, axis=None, squeezed=output.squeezed)


def _forms_of_scores(name: str, trials: Trials) -> dict[str, Output]:
    """Of those that can be compared row by row."""
    forms = {}
    for score in trials.probed.scores.get(name, ()):
        with suppress(ValueError):
            if _rows_axis(score, trials) and ((form := _form(score, trials)).keeps_length or -1 not in form.shape):
                forms[score] = form
    return forms


def _form(name: str, trials: Trials) -> Output:
    runs = [(one.length, one.outputs[name].shape) for one in trials.alone]
    rank, axis = _rows_axis(name, trials) or (max(len(shape) for _, shape in runs), None)
    squeezed = any(len(shape) < rank for _, shape in runs)
    if squeezed and axis is not None and not trials.feeding.fills:
        pieces = [*trials.company, *trials.pairs]
        runs = [(piece.rows[0].length, piece.outputs[name].shape) for piece in pieces if piece.outputs]
    runs = [(length, shape) for length, shape in runs if len(shape) == rank]
    if axis is None and trials.feeding.fills:
        raise ValueError(f'"{name}" has no dimension for rows, and the model can\'t run one row alone')
    if axis is None and not squeezed and all(shape[:1] == (1,) for _, shape in runs):
        axis = 0
    sizes = [[shape[at] for _, shape in runs] for at in range(rank) if at != axis]
    varying = [own for own in sizes if len(set(own)) > 1 or 0 in own]
    if len(varying) > 1:
        raise ValueError(f'"{name}" has several sizes that vary')
    keeps_length = varying == [[length for length, _ in runs]] and bool(runs[0][0])
    return Output(tuple(-1 if own in varying else own[0] for own in sizes), keeps_length, axis, squeezed)


def _rows_axis(name: str, trials: Trials) -> tuple[int, int] | None:
    """The output's rank, and the one dimension that always has as many entries as there are rows."""
    feeding, alone = trials.feeding, [one.outputs[name] for one in trials.alone]
    pieces = [(len(piece.rows), piece.outputs[name]) for piece in trials.company if piece.outputs]
    if not pieces:
        return None
    rank = pieces[0][1].ndim
    pieces += [(1, array) for array in alone if array.ndim >= rank]
    for axis in range(rank):
        counted = all(array.ndim == rank and array.shape[axis] == feeding.filled(rows) for rows, array in pieces)
        # A fixed batch size may be another dimension's size too. A lone row's copies are alike along only one.
        if counted and (not feeding.fixed_rows or _is_repeated(np.moveaxis(alone[0], axis, 0), trials.model.noise)):
            return rank, axis
    return None


def _is_repeated(rows: Array, noise: float) -> bool:
    return distance(rows, [rows[0]] * len(rows), excuses_a_tie=False) <= noise


def _why_alone(name: str, forms: dict[str, Output], trials: Trials) -> str:
    if not forms[name].finite and not any(np.isfinite(one.outputs[name]).any() for one in trials.usual):
        if trials.probed.has_nan_weights or all(map(is_realistic, trials.takes.values())):
            raise ValueError(f'"{name}" is NaN or infinity on every example row')
        return f'"{name}" is NaN or infinity on every generated row, so they prove nothing'
    if trials.feeding.fixed_rows == 1:
        return "its batch size is fixed at 1"
    pieces = [piece.outputs for piece in trials.company if piece.outputs]
    if because := trials.probed.batch_wide(name, pieces):
        return because
    if not pieces or len(pieces) < len(trials.company):
        return f"it fails on several example rows at once: {trials.error}"
    if _rows_axis(name, trials) is None:
        return f'"{name}" does not have one entry for each row of a batch'
    if _all_agree(forms, trials, trials.company):
        return ""
    if _all_agree(forms, trials, [trials.together(trials.usual[:1])]):
        return f'a row\'s "{name}" changes with the rows beside it'
    return f'"{name}" differs from run to run, so example rows prove nothing'


def _why_unpadded(name: str, output: Output, trials: Trials) -> str:
    varying = [kind for kind in trials.takes.values() if kind.varies]
    if not any(kind.is_mask for kind in varying):
        return "it reads no mask from tokenize, which padding needs"
    if len({kind.lengths for kind in varying}) > 1:
        return "the mask covers only some of its inputs"
    if -1 in output.shape and not output.keeps_length:
        return f'"{name}" has a length of its own, from which padding could not be cut'
    if len(trials.lengths) < 2 or not trials.takes_every_length:
        return "it fails at some lengths"
    return ""


def _all_agree(forms: dict[str, Output], trials: Trials, pieces: Sequence[Together], side: Side = "right") -> bool:
    return all(_agrees(name, output, trials, pieces, side) for name, output in forms.items())


def _agrees(name: str, output: Output, trials: Trials, pieces: Sequence[Together], side: Side) -> bool:
    def rows_of(array: Array, count: int) -> Array:
        if trials.feeding.filled(count) == 1:
            return array.reshape(1, *output.shape)
        return np.moveaxis(array, output.axis or 0, 0)[:count]

    def unpadded(row: Array, length: int) -> Array:
        if not output.keeps_length:
            return row
        size = row.shape[axis := output.shape.index(-1)]
        return row.take(range(size - length, size) if side == "left" else range(length), axis)

    got, want = [], []
    for piece in pieces:
        if piece.outputs is None:
            return False
        try:
            for row, alone in zip(rows_of(piece.outputs[name], len(piece.rows)), piece.rows, strict=True):
                got.append(unpadded(row, alone.length))
                want.append(rows_of(alone.outputs[name], 1)[0])
        except (ValueError, IndexError):
            # Its shape is not what the other trials gave.
            return False
    return distance(got, want, np.median, excuses_a_tie=False) <= trials.model.noise
