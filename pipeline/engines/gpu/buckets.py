"""The few shapes that a chain runs at on a GPU, and the TensorRT profiles that cover them."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from headrace.pipeline.engines.chain import Call, Chain
from headrace.pipeline.engines.engine import EngineError

# A piece this large fills a data-centre GPU; a larger one only takes more memory.
_PIECE_POSITIONS = 16_384
_PIECE_BYTES = 96 << 20
_PIECE_ROWS = 4096
_SHORTEST = 16


class Bucket(NamedTuple):
    #: 0 where nothing varies.
    length: int
    rows: int

    def __str__(self) -> str:
        return f"{self.rows} rows" + (f" of length {self.length}" if self.length else "")


class Profile(NamedTuple):
    smallest: Bucket
    usual: Bucket
    largest: Bucket

    def clamp(self, bucket: Bucket) -> Bucket:
        """The nearest bucket that this profile covers. A profile with no length leaves that alone."""
        rows = min(max(bucket.rows, self.smallest.rows), self.largest.rows)
        length = min(max(bucket.length, self.smallest.length), self.largest.length)
        return Bucket(length or bucket.length, rows)


def derive_buckets(chain: Chain) -> list[Bucket]:
    """Sorted by length, then rows."""
    if not chain.lengths:
        fitting = 1 << max(_PIECE_BYTES // chain.row_bytes, 1).bit_length() - 1
        return [Bucket(0, rows) for rows in _row_counts(chain.max_rows or min(fitting, _PIECE_ROWS))]
    if chain.max_length is None:
        model = chain.calls[0].model.name
        raise EngineError(f'model "{model}" reads a length that varies; on TensorRT it needs a max_length')
    buckets = []
    for length in _lengths(chain.max_length, chain.padded):
        if length < min(chain.min_length, chain.max_length):
            continue
        rows = max(1, min(_PIECE_POSITIONS // length, chain.max_rows or _PIECE_ROWS))
        buckets += [Bucket(length, count) for count in _row_counts(rows)]
    return buckets


def _lengths(longest: int, padded: bool) -> list[int]:
    """16, 32, 48, 64, 96, 128 and so on. Unpadded rows run at their own length, so they need fewer."""
    lengths, length = {longest}, _SHORTEST
    while length < longest:
        lengths |= {length, length * 3 // 2} if padded and length > _SHORTEST else {length}
        length *= 2 if padded else 4
    return sorted(length for length in lengths if length <= longest)


def _row_counts(most: int) -> list[int]:
    return sorted({1, *(max(1, most // divisor) for divisor in (16, 4, 2, 1))})


def derive_profiles(call: Call, buckets: Sequence[Bucket]) -> list[Profile]:
    """One profile for lengths within a factor of four, so that none has both the most rows and the longest."""
    if not call.lengths:
        largest = Bucket(0, max(bucket.rows for bucket in buckets))
        return [Profile(Bucket(0, 1), largest, largest)]
    profiles, shortest = [], min(call.model.spec.min_length, buckets[0].length)
    for _, members in groupby(buckets, lambda bucket: ((bucket.length - 1) // 32).bit_length() + 1 >> 1):
        group = list(members)
        usual = max(bucket for bucket in group if bucket.length == group[len(group) // 2].length)
        largest = Bucket(group[-1].length, max(bucket.rows for bucket in group))
        profiles.append(Profile(Bucket(shortest, 1), usual, largest))
        shortest = largest.length + 1
    return profiles


def fit_to(profiles: Sequence[Profile], buckets: Iterable[Bucket]) -> list[Bucket]:
    """Move buckets to where a prebuilt plan can run them."""
    by_length = sorted(profiles, key=lambda profile: (profile.largest.length, -profile.largest.rows))
    return sorted(
        {
            next((one for one in by_length if one.largest.length >= bucket.length), by_length[-1]).clamp(bucket)
            for bucket in buckets
        }
    )


def input_shapes(call: Call, bucket: Bucket) -> dict[str, tuple[int, ...]]:
    return {name: (bucket.rows, *kind.shape_at(bucket.length)) for name, kind in call.takes.items()}
