"""How far a shadow's outputs lie from its primary's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.worker.reports.answers import Outputs
from headrace.worker.reports.summary import Spread

_FURTHEST = 3


@dataclass
class OutputDifference:
    name: str
    compared: int = 0
    identical: int = 0
    #: The pairs with no distance between them: of other shapes or types, or not finite in other places.
    unlike: int = 0
    #: For floats: the length of the difference over that of the longer of the two.
    relative: Spread | None = None
    largest_gap: float | None = None
    #: For float vectors.
    mean_cosine: float | None = None
    lowest_cosine: float | None = None
    furthest_ids: list[str] = field(default_factory=list)


@dataclass
class Differences:
    shadow: str
    primary: str
    #: Why nothing was compared.
    obstacle: str | None = None
    #: Otherwise a request is named by the TOPIC:PARTITION:OFFSET of its primary's result.
    has_ids: bool = True
    sampled: int = 0
    paired: int = 0
    #: Left out, as several results had the same identity.
    ambiguous: int = 0
    only_shadow_failed: int = 0
    only_primary_failed: int = 0
    both_failed: int = 0
    outputs: list[OutputDifference] = field(default_factory=list)
    #: The outputs that only one of the two has.
    unshared: list[str] = field(default_factory=list)

    def measure(self, pairs: Iterable[tuple[str, Outputs, Outputs]]) -> None:
        """Each pair is a request's name, the shadow's outputs and the primary's."""
        by_output: defaultdict[str, list[tuple[str, Any, Any]]] = defaultdict(list)
        unshared: set[str] = set()
        for name, own, other in pairs:
            self.paired += 1
            self.both_failed += own is None and other is None
            self.only_shadow_failed += own is None and other is not None
            self.only_primary_failed += own is not None and other is None
            if own is not None and other is not None:
                unshared |= own.keys() ^ other.keys()
                for output in own.keys() & other.keys():
                    by_output[output].append((name, own[output], other[output]))
        self.outputs = [_measure(output, by_output[output]) for output in sorted(by_output, key=str)]
        self.unshared = sorted(unshared, key=str)


def _measure(output: str, pairs: list[tuple[str, Any, Any]]) -> OutputDifference:
    found = OutputDifference(output, len(pairs))
    relatives, cosines, ranked = [], [], []
    for name, own, other in pairs:
        if not (_is_float(own) or _is_float(other)):
            distance = float(not _equal(own, other))
        elif finite := _finite_parts(own, other):
            a, b = finite
            gap = float(np.abs(a / 2 - b / 2).max(initial=0)) * 2
            # Scaled first, so that squares neither overflow nor vanish.
            scale = max(np.abs(a).max(initial=0), np.abs(b).max(initial=0)) or 1
            a, b = a / scale, b / scale
            lengths = float(np.linalg.norm(a)), float(np.linalg.norm(b))
            relatives.append(distance := float(np.linalg.norm(a - b)) / (max(lengths) or 1))
            found.largest_gap = max(found.largest_gap or 0, gap)
            if len(a) > 1 and min(lengths):
                cosines.append(float(a @ b) / lengths[0] / lengths[1])
        else:
            found.unlike, distance = found.unlike + 1, np.inf
        found.identical += not distance
        if distance:
            ranked.append((-distance, name))
    if relatives:
        found.relative = Spread.of(relatives)
    if cosines:
        found.mean_cosine, found.lowest_cosine = float(np.mean(cosines)), min(cosines)
    found.furthest_ids = [name for _, name in sorted(ranked)[:_FURTHEST]]
    return found


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _equal(own: Any, other: Any) -> bool:
    first, second = (one.tolist() if isinstance(one, np.ndarray) else one for one in (own, other))
    return bool(first == second)


def _finite_parts(own: Any, other: Any) -> tuple[Any, Any] | None:
    if not (isinstance(own, np.ndarray) and isinstance(other, np.ndarray)):
        return None
    a, b = own.astype(float).squeeze(), other.astype(float).squeeze()
    if a.shape != b.shape:
        return None
    finite = np.isfinite(a) & np.isfinite(b)
    return (a[finite], b[finite]) if np.array_equal(a[~finite], b[~finite], equal_nan=True) else None
