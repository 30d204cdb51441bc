"""`headrace table`"""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from headrace.pipeline.tables import format
from headrace.pipeline.tables.opening import open_store
from headrace.pipeline.tables.store import Chunk, Store, StoreDown
from headrace.pipeline.versions.folders import versions_in
from headrace.schemas.errors import ServiceError, suggest
from headrace.schemas.service.service import Service
from headrace.worker.commands.table_files import TableRows, read_table


@contextmanager
def _store(file: Path, name: str) -> Iterator[Store]:
    service = Service.from_file(file)
    if not (spec := service.file.tables.get(name)):
        raise service.source.error(("tables",), f'no table "{name}"; {suggest(name, service.file.tables)}')
    if spec.plain:
        raise ServiceError(f'table "{name}" is plain: its data is yours to write')
    with closing(open_store(name, spec, service.source.folder)) as store:
        try:
            yield store
        except ValueError as error:
            raise ServiceError(f'table "{name}": {error}') from None


def load(
    file: Path,
    name: str,
    source: Path,
    encoding: format.Encoding,
    id_column: str | None,
    text_ids: bool,
    reshape: bool,
    version: int = 0,
) -> None:
    with _store(file, name) as store, Progress(console=Console(stderr=True)) as progress:
        bar, rows = progress.add_task("Loading", total=1), _read(source, id_column, text_ids)
        if (first := next(rows, None)) is None or not first.vectors.size:
            raise ValueError(f"{source} holds no vectors")
        is_text, width = first.ids.dtype == object, first.vectors.shape[1]
        info = format.Info(
            format.FORMAT, version, uuid.uuid4().hex, "text" if is_text else "integer", width, encoding, 0
        )
        if not reshape and (live := _live(store)) and (live.ids, live.width) != (info.ids, width):
            raise ValueError(
                f"it has {live.ids} ids and {live.width} values a row, but {source} has {info.ids} ids and {width}, "
                "which running workers would refuse. If you mean to restart them, add --reshape"
            )

        def chunks() -> Iterator[Chunk]:
            for ids, vectors, done in chain([first], rows):
                if vectors.shape[1] != width:
                    raise ValueError(f"{source}: its vectors differ in length")
                try:
                    yield format.keys_of(ids), format.encode(vectors, info)
                except format.NotFinite as error:
                    raise ValueError(
                        f"{source}: the vector of id {ids[error.args[0]]} is not finite as {encoding}"
                    ) from None
                progress.update(bar, completed=done)

        store.load(info, chunks(), partial(_has_its_models, Service.from_file(file), name))
    show(file, name)


def show(file: Path, name: str) -> None:
    with _store(file, name) as store:
        if not (versions := store.versions()):
            raise ValueError(f"it has no version yet; make one with: headrace table load {file} {name} INPUT")
        with closing(store.open(versions[0])) as reader:
            info = reader.info
            assert info
            print(f"table {name}: version {info.version}, format {info.format}")
            print(f"  {info.count:,} {info.ids} ids, each with {info.width} values as {info.encoding}")
            print(f"  {decimal(reader.size())} in its store")


def _has_its_models(service: Service, table: str, version: int) -> bool:
    """A worker may be serving such a version, however old. Where a model's folder is out of sight, it may have any."""
    models = service.file.models
    names = [name for names in service.file.together if table in names for name in names if name in models]
    folders = [service.source.folder / models[name].source for name in names]
    return bool(folders) and all(
        not one.is_dir() or version in (own.number for own in versions_in(one)) for one in folders
    )


def _live(store: Store) -> format.Info | None:
    for version in store.versions():
        with suppress(ValueError, StoreDown), closing(store.open(version)) as reader:
            return reader.info
    return None


def _read(source: Path, id_column: str | None, text_ids: bool) -> Iterator[TableRows]:
    try:
        yield from read_table(source, id_column, text_ids)
    except UnicodeError:
        raise ValueError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, OSError) as error:
        raise ValueError(f"{source}: {getattr(error, 'strerror', None) or error}") from None
