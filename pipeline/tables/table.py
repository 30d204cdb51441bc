"""One version of a table, behind its own cache. So a cache never mixes two."""

import threading

import numpy as np

from headrace.pipeline.tables import format
from headrace.pipeline.tables.store import Reader
from headrace.schemas.columns import Array

_SPREAD = np.uint64(0x9E3779B97F4A7C15)
# What a cached text id may take. A longer one is fetched every time.
_TEXT_CHARACTERS, _TEXT_BYTES = 64, 336
_EMPTY, _MISSING, _FOUND = range(3)


class Table:
    """The cache has one slot for each hash of an id, so a whole batch is looked up with a few array operations."""

    def __init__(self, reader: Reader, cache_bytes: int) -> None:
        self.reader = reader
        self.info = info = reader.info
        if info:
            is_text = info.ids == "text"
            self._slots = max(1, min(cache_bytes // (4 * info.width + 9 + _TEXT_BYTES * is_text), 8 * info.count))
            self._ids = np.zeros(self._slots, object if is_text else np.int64)
            self._states = np.zeros(self._slots, np.uint8)
            self._vectors = np.zeros((self._slots, info.width), np.float32)
            self._lock = threading.Lock()

    @property
    def version(self) -> str:
        return str(self.info.version) if self.info else ""

    def cached(self, ids: Array) -> tuple[Array, Array, Array]:
        """For `int64` or object ids: their vectors, which are missing, and which the cache knows nothing of."""
        slots = self._slots_of(ids)
        with self._lock:
            vectors, states, held = self._vectors.take(slots, axis=0), self._states.take(slots), self._ids.take(slots)
        unknown = (held != ids) | (states == _EMPTY)
        return vectors, (states == _MISSING) & ~unknown, np.flatnonzero(unknown)

    def fetch(self, ids: Array) -> tuple[Array, Array]:
        """Vectors, with zeros for the ids that are missing, and which those are. Each id is asked for once."""
        assert self.info
        distinct, places = _distinct(ids)
        values = self.reader.get(format.keys_of(distinct))
        found = np.fromiter(map(bool, values), bool, len(values))
        vectors = np.zeros((len(distinct), self.info.width), np.float32)
        vectors[found] = format.decode(list(filter(None, values)), self.info)
        self._remember(distinct, vectors, found)
        return vectors.take(places, axis=0), ~found[places]

    def _remember(self, ids: Array, vectors: Array, found: Array) -> None:
        # One id for each slot, so that its id and its vector can't come from two.
        slots, chosen = np.unique(self._slots_of(ids), return_index=True)
        if ids.dtype == object:
            short = np.array([len(text) <= _TEXT_CHARACTERS for text in ids[chosen]], bool)
            slots, chosen = slots[short], chosen[short]
        with self._lock:
            self._ids[slots], self._vectors[slots] = ids[chosen], vectors[chosen]
            self._states[slots] = np.where(found[chosen], _FOUND, _MISSING)

    def _slots_of(self, ids: Array) -> Array:
        codes = np.fromiter(map(hash, ids), np.int64, len(ids)) if ids.dtype == object else ids
        mixed = codes.view(np.uint64) * _SPREAD
        mixed ^= mixed >> np.uint64(29)
        slots: Array = ((mixed * _SPREAD >> np.uint64(32)) * np.uint64(self._slots) >> np.uint64(32)).view(np.int64)
        return slots


def _distinct(ids: Array) -> tuple[Array, Array]:
    if ids.dtype != object:
        return np.unique(ids, return_inverse=True)
    numbers = {text: number for number, text in enumerate(dict.fromkeys(ids))}
    return np.array(list(numbers), object), np.fromiter(map(numbers.__getitem__, ids), np.int64, len(ids))
