"""What a node's op can ask for: the service's files, models and tables."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from headrace.pipeline.engines.model import Model
from headrace.pipeline.op_metrics import NodeMetrics
from headrace.pipeline.tables.table import Table
from headrace.pipeline.versions.loader import Loader
from headrace.pipeline.versions.snapshot import Snapshots
from headrace.pipeline.versions.sources import File, in_model, locate
from headrace.schemas.columns import Array
from headrace.schemas.errors import suggest


@dataclass
class Uses:
    """What a node's op asked for."""

    models: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)
    #: By source, each file's stamp when it was asked for.
    files: dict[str, Hashable] = field(default_factory=dict)


@dataclass(frozen=True)
class TableHandle:
    """Within `process`, it reads the version that the batch started with."""

    _snapshots: Snapshots
    _name: str

    @property
    def current(self) -> Table:
        return self._snapshots.for_batch().tables.get(self._name) or self._snapshots.current.tables[self._name]

    def get(self, keys: Iterable[str | bytes]) -> list[bytes | None]:
        """Of a plain table, each key's value or None. Raises `RetryLater` if the store is down."""
        if (table := self.current).info:
            raise TypeError(f'table "{self._name}" holds vectors; read it with a lookup node')
        encoded = [key.encode() if isinstance(key, str) else key for key in keys]
        if not all(isinstance(key, bytes) for key in encoded):
            raise TypeError("keys are str or bytes")
        return table.reader.get(encoded)


@dataclass(frozen=True)
class ModelHandle:
    """Within `process`, it runs the version that the batch started with."""

    _snapshots: Snapshots
    _name: str

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """On ONNX Runtime."""
        session = self._snapshots.for_batch().sessions.get(self._name) or self._snapshots.current.sessions[self._name]
        return dict(zip((one.name for one in session.get_outputs()), session.run(None, dict(inputs)), strict=True))


class Resources:
    def __init__(self, loader: Loader, uses: Uses | None = None, metrics: NodeMetrics | None = None) -> None:
        self.service, self.backends, self.snapshots = loader.service, loader.backends, loader.snapshots
        #: Only what an op declares in `setup` is exported.
        self.metrics = metrics or NodeMetrics()
        self._loader = loader
        self._uses = uses or Uses()

    def noting(self, uses: Uses, metrics: NodeMetrics | None = None) -> "Resources":
        """The same resources, for one node."""
        return Resources(self._loader, uses, metrics or self.metrics)

    def path(self, source: str) -> Path:
        """The local path of an `hf://` or `model://` file, or of one named relative to the service file."""
        return self.locate(source).path

    def locate(self, source: str) -> File:
        if named := in_model(source):
            self.loaded_model(named[0])
            self._uses.models.add(named[0])
            file = self.snapshots.for_batch().files[named[0]].in_version(named[1])
        else:
            file = locate(source, self.service.source.folder)
        self._uses.files[source] = self.stamp(source)
        return file

    def stamp(self, source: str) -> Hashable:
        """It changes when the file does. None for one that can't change, or is gone."""
        if named := in_model(source):
            return self.snapshots.for_batch().sources.get(named[0])
        with suppress(OSError):
            found = (self.service.source.folder / source).stat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return None

    def model(self, name: str) -> ModelHandle:
        with self.snapshots.lock:
            self.snapshots.for_batch().sessions[name] = self.backends.cpu.session(self.loaded_model(name))
        self._uses.models.add(name)
        return ModelHandle(self.snapshots, name)

    def table(self, name: str) -> TableHandle:
        if name not in (specs := self.service.file.tables):
            raise ValueError(f'no table "{name}"; {suggest(name, specs)}')
        with self.snapshots.lock:
            self._loader.need("tables", name)
        self._uses.tables.add(name)
        return TableHandle(self.snapshots, name)

    def loaded_model(self, name: str) -> Model:
        if name not in (specs := self.service.file.models):
            raise ValueError(f'no model "{name}"; {suggest(name, specs)}')
        return self._loader.need("models", name).models[name]
