"""A table in Redis or Valkey, on one server or a cluster.

A version is a number of hashes, and each holds a seal beside its rows. Every read asks for the seal too, so a
server that was emptied, or evicted a hash, is never taken for one that lacks those ids.
"""

import threading
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import hiredis
import msgspec
import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError
from redis.retry import Retry

from headrace.pipeline.tables.format import Info, read_info
from headrace.pipeline.tables.store import Chunk, StoreDown, numbered, require_distinct
from headrace.schemas.columns import Indices, take
from headrace.schemas.service.service_file import TableSpec

# Each costs a command in every bulk read. A cluster needs enough to spread over its nodes.
_BUCKETS, _CLUSTER_BUCKETS = 16, 256
# No id is this: it is neither 8 bytes nor UTF-8.
_SEAL = b"\xff"
_LOCK_S = 120


class _Packer:
    """redis-py's own looks at each argument in Python, which costs as much as the server's work on it."""

    def pack(self, command: str | bytes, *arguments: Any) -> list[bytes]:
        return [hiredis.pack_command((*command.split(), *arguments))]


class RedisStore:
    def __init__(self, name: str, spec: TableSpec) -> None:
        self._spec = spec
        self._prefix = f"headrace:{name}"
        # The address may hold a password.
        self._place = urlsplit(spec.source.get_secret_value()).netloc.rpartition("@")[2]
        self._client: Any = None
        self._connecting = threading.Lock()

    @contextmanager
    def connected(self) -> Iterator[Any]:
        try:
            with self._connecting:
                self._client = self._client or self._connect()
            yield self._client
        except (RedisError, RedisClusterException, OSError) as error:
            # A server's error may quote the command, and so a request's ids.
            raise StoreDown(f"Redis at {self._place} failed ({type(error).__name__})") from None

    def _connect(self) -> Any:
        url, timeout_s = self._spec.source.get_secret_value(), self._spec.timeout_ms / 1000
        # One retry replaces a connection that has gone stale. Longer waits are the worker's.
        options: dict[str, Any] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
        options["retry"] = Retry(NoBackoff(), 1)
        single: Any = redis.Redis.from_url(url, **options, command_packer=_Packer())
        try:
            single.execute_command("CLUSTER INFO")
        except redis.ResponseError:
            return single
        except TypeError:
            raise ValueError("its address has an option that redis-py does not know") from None
        single.close()
        return redis.RedisCluster.from_url(url, **options)

    def versions(self) -> Sequence[Hashable]:
        with self.connected() as client:
            return [b""] if self._spec.plain else self._kept(client)

    def _kept(self, client: Any) -> list[bytes]:
        current, previous = (client.get(f"{self._prefix}:{key}") for key in ("current", "previous"))
        older = sorted(client.smembers(f"{self._prefix}:older"), key=lambda one: -read_info(one).version)
        return list(dict.fromkeys(filter(None, [current, previous, *older]))) if current else []

    def open(self, version: Hashable) -> "RedisReader":
        assert isinstance(version, bytes)
        reader = RedisReader(self, None if self._spec.plain else read_info(version))
        reader.read(dict.fromkeys(range(reader.info.buckets if reader.info else 0), ()))
        return reader

    def hashes(self, info: Info) -> list[str]:
        return [f"{self._prefix}:{info.token}:{bucket}" for bucket in range(info.buckets)]

    def load(self, info: Info, chunks: Iterable[Chunk], keeps: Callable[[int], bool]) -> Info:
        with self.connected() as client:
            lock = client.lock(f"{self._prefix}:lock", _LOCK_S, blocking=False)
            if not lock.acquire():
                raise ValueError(f"another load of this table is running, or was killed less than {_LOCK_S} s ago")
            try:
                return self._load(client, lock, info, chunks, keeps)
            finally:
                with suppress(RedisError, RedisClusterException):
                    self._sweep(client)
                    lock.release()

    def _load(self, client: Any, lock: Any, info: Info, chunks: Iterable[Chunk], keeps: Callable[[int], bool]) -> Info:
        self._sweep(client)
        current = client.get(f"{self._prefix}:current")
        buckets = _CLUSTER_BUCKETS if isinstance(client, redis.RedisCluster) else _BUCKETS
        info = msgspec.structs.replace(numbered(info, read_info(current).version if current else 0), buckets=buckets)
        client.sadd(f"{self._prefix}:written", msgspec.json.encode(info))
        hashes, written = self.hashes(info), 0
        for keys, values in chunks:
            lock.reacquire()
            pipe = client.pipeline(transaction=False)
            for bucket, places in _by_bucket(keys, buckets).items():
                pipe.hset(hashes[bucket], items=[item for at in places.tolist() for item in (keys[at], values[at])])
            pipe.execute()
            written += len(keys)
        pipe = client.pipeline(transaction=False)
        for name in hashes:
            pipe.hset(name, _SEAL, 1)
            pipe.hlen(name)
        require_distinct(written, sum(pipe.execute()[1::2]) - buckets)
        lock.reacquire()
        for older in self._kept(client)[1:]:
            (client.sadd if keeps(read_info(older).version) else client.srem)(f"{self._prefix}:older", older)
        if current:
            client.set(f"{self._prefix}:previous", current)
        client.set(f"{self._prefix}:current", msgspec.json.encode(info := msgspec.structs.replace(info, count=written)))
        return info

    def _sweep(self, client: Any) -> None:
        """Deletes what is left of loads that failed, and of versions that are no longer kept."""
        kept = {read_info(one).token for one in self._kept(client)}
        for written in client.smembers(f"{self._prefix}:written"):
            if (info := read_info(written)).token not in kept:
                client.unlink(*self.hashes(info))
                client.srem(f"{self._prefix}:written", written)

    def close(self) -> None:
        if self._client:
            self._client.close()


class RedisReader:
    def __init__(self, store: RedisStore, info: Info | None) -> None:
        self.info = info
        self._store = store
        self._hashes = store.hashes(info) if info else []

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        values: list[bytes | None]
        if not self.info:
            with self._store.connected() as client:
                values = getattr(client, "mget_nonatomic", client.mget)(list(keys)) if keys else []
            return values
        groups = _by_bucket(keys, self.info.buckets)
        answers = self.read({bucket: take(keys, places) for bucket, places in groups.items()})
        found = np.empty(len(keys), object)
        for places, answer in zip(groups.values(), answers, strict=True):
            found[places] = np.fromiter(answer, object, len(places))
        values = found.tolist()
        return values

    def read(self, wanted: dict[int, Iterable[bytes]]) -> list[list[bytes | None]]:
        with self._store.connected() as client:
            pipe = client.pipeline(transaction=False)
            for bucket, keys in wanted.items():
                pipe.hmget(self._hashes[bucket], [*keys, _SEAL])
            answers: list[list[bytes | None]] = pipe.execute()
        if not all(answer[-1] for answer in answers):
            raise StoreDown("Redis no longer holds all of this table's version; load it again")
        return answers

    def size(self) -> int:
        with self._store.connected() as client:
            return sum(client.memory_usage(name) or 0 for name in self._hashes)

    def close(self) -> None:
        """Its connections are its store's."""


def _by_bucket(keys: Sequence[bytes], buckets: int) -> dict[int, Indices]:
    numbers = (np.fromiter(map(zlib.crc32, keys), np.uint32, len(keys)) % buckets).astype(np.uint16)
    groups = np.split(numbers.argsort(kind="stable"), np.bincount(numbers).cumsum())
    return {bucket: places for bucket, places in enumerate(groups) if len(places)}
