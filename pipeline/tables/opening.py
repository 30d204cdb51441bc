"""Which store holds a table. Only that store's library is imported."""

from pathlib import Path

from headrace.pipeline.tables.store import Store
from headrace.schemas.service.service_file import TableSpec


def open_store(name: str, spec: TableSpec, folder: Path) -> Store:
    if spec.is_remote:
        from headrace.pipeline.tables.redis_store import RedisStore

        return RedisStore(name, spec)
    from headrace.pipeline.tables.rocks_store import RocksStore

    return RocksStore(folder / spec.source.get_secret_value(), spec.plain)
