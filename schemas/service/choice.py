"""Which variant serves a request: by its tags, then by weight. Producers and workers share this rule."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.schemas.service.service_file import BatchSpec, ClientSpec

_64_BITS = (1 << 64) - 1


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    workflow: str
    #: Empty for a variant that shares the untagged partitions, and for a shadow.
    partitions: frozenset[int]
    weight: float
    match: Mapping[str, frozenset[str]]
    shadows: str | None
    timeout_ms: int
    op_timeout_ms: int
    batch: BatchSpec
    client: ClientSpec
    #: What its requests may ask for: its own workflow and the allowed ones, and (workflow, node) pairs to wire.
    workflows: tuple[str, ...]
    nodes: tuple[tuple[str, str], ...]
    takes_workflows: bool

    def matches(self, tags: Mapping[str, str]) -> bool:
        return bool(self.match) and all(tags.get(name) in values for name, values in self.match.items())


def seed_of(key: bytes) -> int:
    return zlib.crc32(key)


class Choice:
    """Each variant draws a score for a request's seed, and the highest wins.

    A score depends only on the seed and on that variant's name and weight. So raising a weight moves keys only
    towards its variant, and a choice among some of the variants agrees with the choice among all.
    """

    def __init__(self, endpoint: str, variants: Sequence[Variant]) -> None:
        self.variants = variants
        self.tags = {name for variant in variants for name in variant.match}
        self._salts = [zlib.crc32(f"{endpoint}/{variant.name}".encode()) for variant in variants]
        self._usual = [index for index, one in enumerate(variants) if one.weight and not one.match]

    def choose(self, seed: int, tags: Mapping[str, str]) -> int | None:
        """An index into `variants`, or None where no variant takes these tags."""
        matched = [index for index, one in enumerate(self.variants) if one.weight and one.matches(tags)] if tags else ()
        pool = matched or self._usual
        if len(pool) < 2:
            return pool[0] if pool else None
        return max(pool, key=lambda index: self.variants[index].weight / -math.log(_draw(seed, self._salts[index])))

    def choose_untagged(self, seeds: Sequence[int]) -> list[int]:
        """`choose` for many requests that have no tags."""
        array = np.array(seeds, np.uint64)
        scores = [self.variants[index].weight / -np.log(_draw(array, self._salts[index])) for index in self._usual]
        chosen: list[int] = np.array(self._usual)[np.argmax(scores, axis=0)].tolist()
        return chosen


def _draw(seed: Any, salt: int) -> Any:
    """Uniform between 0 and 1, for one seed or an array of them. The mixing is SplitMix64's."""
    bits = seed << 32 | salt
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _64_BITS
    return (((bits ^ bits >> 31) >> 12) + 0.5) / (1 << 52)
