"""A table on local disk: a folder of numbered versions, each a RocksDB that is never written again."""

import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from rocksdict import AccessType, BlockBasedOptions, Cache, DBCompressionType, Options, Rdict, WriteBatch, WriteOptions

from headrace.pipeline.tables.format import Info, read_info
from headrace.pipeline.tables.store import Chunk, StoreDown, numbered, require_distinct
from headrace.pipeline.versions.folders import Version, versions_in

_INFO = "table.json"
_WRITTEN_BY_READERS = ("LOG", "LOCK", "rocksdict-config.json")


def rocks_options() -> Options:
    """Vectors don't compress, and the system's page cache holds the blocks."""
    options, blocks = Options(raw_mode=True), BlockBasedOptions()
    blocks.set_bloom_filter(10, False)
    blocks.set_block_cache(Cache(8 << 20))
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(DBCompressionType.none())
    options.set_write_buffer_size(32 << 20)
    # With every file open, a version that is deleted stays readable.
    options.set_max_open_files(-1)
    return options


class RocksReader:
    def __init__(self, path: Path, plain: bool) -> None:
        self._path = path
        try:
            self.info = None if plain else read_info((path / _INFO).read_bytes())
            # Even a reader writes a few files, and the folder may be on a read-only volume.
            with tempfile.TemporaryDirectory(prefix="headrace-") as links:
                for file in path.absolute().iterdir():
                    if file.name not in _WRITTEN_BY_READERS:
                        Path(links, file.name).symlink_to(file)
                self._db: Any = Rdict(links, rocks_options(), access_type=AccessType.read_only(False))
        except ValueError:
            raise
        except Exception as error:
            # rocksdict raises nothing more specific.
            raise ValueError(f"can't open {path}: {error}") from None
        # RocksDB reads a manifest that was cut short as an earlier, smaller database.
        if self.info and self._db.property_int_value("rocksdb.estimate-num-keys") != self.info.count:
            self.close()
            raise ValueError(f"{path} is incomplete")

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        try:
            values: list[bytes | None] = self._db.get(list(keys))
        except Exception as error:
            raise StoreDown(f"can't read {self._path}: {error}") from None
        return values

    def size(self) -> int:
        return sum(file.stat().st_size for file in self._path.iterdir())

    def close(self) -> None:
        self._db.close()


class RocksStore:
    def __init__(self, folder: Path, plain: bool) -> None:
        self._folder = folder
        self._plain = plain

    def versions(self) -> Sequence[Hashable]:
        if self._plain:
            return [Version(0, self._folder, ())]
        try:
            return versions_in(self._folder) if self._folder.exists() else []
        except OSError as error:
            raise StoreDown(f"can't read {self._folder}: {error.strerror}") from None

    def open(self, version: Hashable) -> RocksReader:
        assert isinstance(version, Version)
        reader = RocksReader(version.path, self._plain)
        # A version that is copied in goes by its folder's name.
        reader.info = reader.info and msgspec.structs.replace(reader.info, version=version.number)
        return reader

    def load(self, info: Info, chunks: Iterable[Chunk], keeps: Callable[[int], bool]) -> Info:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / ".lock", blocking=False):
                return self._load(info, chunks, keeps, self._folder / ".loading")
        except Timeout:
            raise ValueError("another load of this table is running") from None
        except OSError as error:
            raise StoreDown(f"can't write to {self._folder}: {error.strerror}") from None

    def _load(self, info: Info, chunks: Iterable[Chunk], keeps: Callable[[int], bool], draft: Path) -> Info:
        shutil.rmtree(draft, ignore_errors=True)
        try:
            older = versions_in(self._folder)
            info = numbered(info, older[0].number if older else 0)
            info = msgspec.structs.replace(info, count=_write(draft, chunks))
            (draft / _INFO).write_bytes(msgspec.json.encode(info))
            RocksReader(draft, plain=False).close()
            draft.rename(self._folder / str(info.version))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        # The best one before it stays, to go back to.
        for version in list(dropwhile(lambda one: not _opens(one), older))[1:]:
            is_own = version.path.parent == self._folder.resolve() and (version.path / _INFO).exists()
            if is_own and not keeps(version.number):
                shutil.rmtree(version.path)
        return info

    def close(self) -> None:
        pass


def _opens(version: Version) -> bool:
    try:
        RocksReader(version.path, plain=False).close()
    except ValueError:
        return False
    return True


def _write(path: Path, chunks: Iterable[Chunk]) -> int:
    options, written = rocks_options(), 0
    unlogged: Any = WriteOptions()
    options.set_disable_auto_compactions(True)
    unlogged.disable_wal = True
    db: Any = Rdict(str(path), options)
    try:
        for keys, values in chunks:
            batch = WriteBatch(raw_mode=True)
            for key, value in sorted(zip(keys, values, strict=True)):
                batch.put(key, value)
            db.write(batch, unlogged)
            written += len(keys)
        db.flush()
        # One sorted run makes a lookup one read.
        db.compact_range(None, None)
        require_distinct(written, sum(1 for _ in db.keys()))  # noqa: SIM118
    finally:
        db.close()
    return written
