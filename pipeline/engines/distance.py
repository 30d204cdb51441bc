"""How far answers lie from those that they should be."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from headrace.schemas.columns import Array

#: From this many values on, one label that differs is excused.
FEWEST_LABELS = 12


def distance(
    got: Iterable[Array], want: Iterable[Array], usual: Callable[[Array], Any] = np.mean, excuses_a_tie: bool = True
) -> float:
    """For floats, the worst row's relative error. For anything else, the share of values that differ.

    A row that is nearly zero is measured against the `usual` of the rows' sizes.
    """
    pairs = [(np.ravel(a), np.ravel(b)) for a, b in zip(got, want, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        return math.inf
    if pairs[0][1].dtype.kind != "f":
        differ = np.concatenate([a != b for a, b in pairs])
        excused = excuses_a_tie and len(differ) >= FEWEST_LABELS
        return max(0, int(differ.sum()) - excused) / max(len(differ), 1)
    finite = [(a[np.isfinite(b)].astype(np.float64), b[np.isfinite(b)].astype(np.float64)) for a, b in pairs]
    gaps = np.array([np.linalg.norm(a - b) for a, b in finite])
    sizes = np.array([np.linalg.norm(b) for _, b in finite])
    errors = gaps / np.maximum(sizes, max(usual(sizes), 1e-12))
    return float(errors.max()) if np.isfinite(errors).all() else math.inf
