"""Rows to try a model on: real text, photo-like images, and numbers. They are the same at every start."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.verdict import Side
from headrace.schemas.columns import Array, ColumnType, Examples

#: A value for each of a model's inputs.
Row: TypeAlias = dict[str, Array]

#: Row `i` of any examples is like row `i + DISTINCT`.
DISTINCT = 8
#: Generated numbers are signed, below 1, all ones, like ages, or like years. A model gets the first that it can take.
STYLES = range(5)
_ONES, _LARGE = 2, {3: (20, 60), 4: (2000, 2020)}
#: Trained models reach their largest values on ordinary sentences and their full stops, which random ids lack.
TEXTS = (
    "The parcel came two days late, and the box was torn. I would like a refund, or else a new one by Friday.",
    "What is the capital of Australia? Many people guess Sydney. It is Canberra, which was founded in 1913.",
    "Great food, friendly staff, and a view of the harbour. We will be back! Five stars from all of us :)",
    "Shares fell by 4.2% on Tuesday, after the bank said that its profit for the year would be under $1.5 billion.",
    "Der Zug nach München fällt heute aus. Où est la gare, s'il vous plaît ? 東京は晴れです。Спасибо за помощь.",
    "ERROR 503: could not connect to db-7 (timeout=30s). See https://example.com/status?id=88 ... retrying.",
    "She opened the door. Nobody was there. The wind had dropped, and far away a dog began to bark.",
    "Plants turn light, water and carbon dioxide into sugar. This is called photosynthesis, and it gives off oxygen.",
)
_USUAL_LENGTH = 24
_SMALLEST_PHOTO = 16
_SHAPES_IN_A_PHOTO = 60


def example_rows(
    takes: Mapping[str, ColumnType],
    lengths: Sequence[int],
    style: int = 0,
    settings: Collection[str] = (),
    words: Sequence[str] = (),
) -> list[Row]:
    """A row for each length. All agree on the `settings`."""
    columns = {}
    for number, (name, kind) in enumerate(takes.items()):
        if kind.examples:
            rows = kind.examples.make(lengths)
        else:
            # Filling a GPU's largest bucket would otherwise take thousands of rows.
            make = functools.cache(functools.partial(_generate, kind, style, tuple(words), number))
            rows = [make(length, at % DISTINCT) for at, length in enumerate(lengths)]
        columns[name] = rows[:1] * len(rows) if name in settings else rows
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def is_realistic(kind: ColumnType) -> bool:
    return bool(kind.examples) or (kind.dtype == "uint8" and _channel_axis(kind) is not None)


def stacked(takes: Mapping[str, ColumnType], rows: Sequence[Row], length: int = 0, side: Side = "right") -> Row:
    """The rows as one piece, padded to `length` if that is given."""

    def padded(row: Array, kind: ColumnType) -> Array:
        if not (length and kind.varies):
            return row
        shape = kind.shape_at(length - row.shape[kind.axis])
        # Where an engine made these floats, its padded positions hold whatever it computed for them.
        is_noise = kind.dtype.startswith("float") and not kind.is_mask
        fill = np.random.default_rng(0).standard_normal(shape) if is_noise else np.full(shape, kind.padding)
        parts = [row, fill.astype(row.dtype)]
        return np.concatenate(parts[::-1] if side == "left" else parts, kind.axis)

    return {name: np.stack([padded(row[name], kind) for row in rows]) for name, kind in takes.items()}


def through(model: Model, takes: Mapping[str, ColumnType], output: str) -> Examples:
    """What a model, which has rows first, gives for its own examples."""

    made: dict[tuple[int, int], Array] = {}

    def make(lengths: Sequence[int]) -> list[Array]:
        cases = [(length, at % DISTINCT) for at, length in enumerate(lengths)]
        if not made.keys() >= set(cases):
            usual = max(model.spec.min_length, min(_USUAL_LENGTH, model.max_length or _USUAL_LENGTH))
            run = model.open()
            for case, row in zip(cases, example_rows(takes, [length or usual for length in lengths]), strict=True):
                made[case] = made[case] if case in made else run(stacked(takes, [row]))[output][0, ...]
        rows = [made[case] for case in cases]
        # Rows of varying length are seldom asked for twice, and may be large.
        if any(lengths):
            made.clear()
        return rows

    return Examples(f"{output} of {model.digest} on {takes}", make)


def _generate(kind: ColumnType, style: int, words: Sequence[str], column: int, length: int, row: int) -> Array:
    random, shape = np.random.default_rng([column, length, row]), kind.shape_at(length)
    if not kind.numeric:
        texts = np.array([*words, " ".join(words), *TEXTS[: 1 if words else None]], object)
        return np.array(random.choice(texts, shape), object)
    if kind.is_mask or style == _ONES:
        return np.ones(shape, kind.dtype)
    if style in _LARGE and not kind.bound:
        return np.asarray(random.uniform(*_LARGE[style], shape)).astype(kind.dtype)
    is_float = kind.dtype.startswith("float")
    if (axis := _channel_axis(kind)) is not None and (is_float or kind.dtype == "uint8"):
        height, width = np.delete(shape, axis)
        pixels = np.moveaxis(_photo(int(height), int(width), row)[..., : shape[axis]], -1, axis)
        return np.asarray(pixels * 255 if not is_float else pixels if style else (pixels - 0.45) / 0.225, kind.dtype)
    if is_float and style:
        return np.asarray(random.uniform(0.05, 1, shape), kind.dtype)
    if is_float:
        # Rows of differing size show a model that scales by, or branches on, the whole batch.
        return np.asarray(random.standard_normal(shape) * (1, 0.2, 0, 4)[row % 4], kind.dtype)
    # Integers of unknown meaning may index a table, and 0 and 1 are in nearly every one.
    values = np.asarray(random.integers(kind.bound or (256 if kind.dtype == "uint8" else 2), size=shape), kind.dtype)
    if not kind.bound and (kind.varies or not row):
        # They may also be a mask or a count, which is never all zeros.
        values.flat[0] = 1
    return values


def _channel_axis(kind: ColumnType) -> int | None:
    """If it has the shape of an image."""
    for axis in (2, 0) if len(kind.shape) == 3 else ():
        if kind.shape[axis] in (1, 3) and np.delete(kind.shape, axis).min() >= _SMALLEST_PHOTO:
            return axis
    return None


def _photo(height: int, width: int, seed: int) -> Array:
    """RGB from 0 to 1. Shaded discs of every size that hide each other have a photo's edges, flats and contrast."""
    random = np.random.default_rng(seed)
    down, across = (axis / max(height, width) for axis in np.ogrid[:height, :width])
    pixels = np.full((height, width, 3), random.random(3))
    for radius in np.geomspace(0.6, 0.02, _SHAPES_IN_A_PHOTO):
        top, left = random.random(2)
        away = np.hypot(down - top, across - left) / radius
        inside = away < 1
        pixels[inside] = random.uniform(-0.1, 1.2) + random.normal(0, 0.15, 3) - 0.2 * away[inside, np.newaxis]
    clipped: Array = (pixels + random.normal(0, 0.015, pixels.shape)).clip(0, 1)
    return clipped
