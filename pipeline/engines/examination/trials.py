"""A model's runs on example rows: alone, at several lengths, in company and padded."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from headrace.pipeline.engines.examination.examples import Row, example_rows, stacked
from headrace.pipeline.engines.examination.probes import Probed
from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.verdict import Feeding, Side
from headrace.schemas.columns import ColumnType

_COMPANY = 4
# Odd lengths, so that no size of the model's own is taken for one, and a round one for models that need that.
_PAST_THE_SHORTEST = (0, 6, 22, 36)
_ROUND_LENGTH = 64
# Attention's cost grows with the square of the length, while sound needs thousands of samples for a few frames.
_MOST_TOKENS, _MOST_NUMBERS = 1024, 4096


class Alone(NamedTuple):
    length: int
    row: Row
    outputs: Row


class Together(NamedTuple):
    rows: Sequence[Alone]
    #: None where the model failed.
    outputs: Row | None


def lengths_to_try(model: Model, takes: Mapping[str, ColumnType]) -> list[int]:
    """Rising, or only 0 where no length varies."""
    if not (varying := [kind for kind in takes.values() if kind.varies]):
        return [0]
    shortest = model.spec.min_length
    is_signal = all(kind.dtype.startswith("float") and len(kind.shape) < 3 for kind in varying if not kind.is_mask)
    is_signal &= varying[0].row_bytes() <= 8
    most = max(max(_MOST_NUMBERS, 4 * model.stride) if is_signal else _MOST_TOKENS, 4 * shortest)
    longest = min(filter(None, (most, model.max_length, *(kind.max_length for kind in varying))))
    lengths = {*(shortest + more for more in _PAST_THE_SHORTEST), _ROUND_LENGTH, longest // 2 + 1, longest}
    return sorted({model.nearest_length(max(shortest, min(length, longest))) for length in lengths})


class Trials:
    """Constructing it makes the runs alone. The others are made when they are first asked for."""

    def __init__(
        self, model: Model, probed: Probed, takes: Mapping[str, ColumnType], feeding: Feeding, style: int
    ) -> None:
        self.model, self.takes, self.feeding, self.style = model, takes, feeding, style
        self.probed = probed
        self._padded: dict[Side, list[Together]] = {}
        #: The model's latest complaint.
        self.error = ""
        self._tried = lengths_to_try(model, takes)
        #: One for each length that it takes.
        self.by_length = self._alone(self._tried) if self._tried[1:] else []
        self.lengths = [one.length for one in self.by_length] if self._tried[1:] else self._tried
        short = [length for length in self.lengths if 1 < length <= model.spec.min_length + _ROUND_LENGTH]
        #: Several of one length.
        self.usual = self._alone((short[-1:] or self.lengths[1:2] or self.lengths) * _COMPANY)
        self.alone = [*self.usual, *self.by_length]

    @cached_property
    def company(self) -> list[Together]:
        """Two pieces of differing size, in which no row has the same place."""
        if self.feeding.fixed_rows == 1 or len(self.usual) < 3:
            return []
        return [self.together(self.usual[:-3:-1]), self.together(self.usual[: self.feeding.fixed_rows])]

    @cached_property
    def pairs(self) -> list[Together]:
        """Each length's row, twice."""
        return [self.together([one, one]) for one in self.by_length]

    @property
    def takes_every_length(self) -> bool:
        """From its shortest to its longest."""
        return self.lengths == [length for length in self._tried if self.lengths[0] <= length <= self.lengths[-1]]

    @cached_property
    def longest(self) -> int | None:
        """Where it fails past some length, as when its table of positions ends."""
        longer = [length for length in self._tried if length > self.lengths[-1]]
        if not (longer and self.takes_every_length and len(self.lengths) > 2):
            return None
        between = range(self.lengths[-1] + 1, longer[0])
        return self.lengths[-1] + bisect_left(between, True, key=lambda length: not self._alone([length]))

    def padded(self, side: Side) -> list[Together]:
        """Short rows beside a longer one, and a lone row padded a long way, as a GPU's bucket does."""
        if side not in self._padded:
            usual = self.usual[0]
            shorter = [one for one in self.by_length if one.length < usual.length]
            rows = [*shorter[::-1], usual][: self.feeding.fixed_rows]
            self._padded[side] = [
                self.together(rows, usual.length, side),
                self.together(rows[:1], self.lengths[-1], side),
            ]
        return self._padded[side]

    def together(self, rows: Sequence[Alone], length: int = 0, side: Side = "right") -> Together:
        return Together(rows, self._outputs([one.row for one in rows], length, side))

    def _alone(self, lengths: Sequence[int]) -> list[Alone]:
        rows = example_rows(self.takes, lengths, self.style, self.feeding.settings, self.model.words)
        made = zip(lengths, rows, (self._outputs([row]) for row in rows), strict=True)
        return [Alone(length, row, outputs) for length, row, outputs in made if outputs]

    def _outputs(self, rows: Sequence[Row], length: int = 0, side: Side = "right") -> Row | None:
        try:
            return self.probed.run(stacked(self.takes, rows, length, side))
        except ValueError as error:
            self.error = str(error)
            return None
