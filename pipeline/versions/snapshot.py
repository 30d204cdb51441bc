"""One version of every model and table. A batch sees one snapshot from its start to its end."""

import threading
import uuid
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.engine import Program
from headrace.pipeline.engines.model import Model
from headrace.pipeline.tables.table import Table
from headrace.pipeline.versions.folders import Version
from headrace.pipeline.versions.sources import File

#: Models and tables that change together, each as its section of the service file and its name.
Group: TypeAlias = tuple[tuple[str, str], ...]
#: A version for each member of a group. A model that is a single file has None.
Choice: TypeAlias = tuple[Hashable, ...]


@dataclass(eq=False)
class Snapshot:
    choices: dict[Group, Choice] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)
    #: Each model's own.
    files: dict[str, File] = field(default_factory=dict)
    #: ONNX Runtime's, for the models that ops run themselves.
    sessions: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    #: By the chain as the plans have it.
    programs: dict[Chain, Program] = field(default_factory=dict)
    #: By the node as the plans have it, the one that has taken its place because its files changed.
    nodes: dict[Any, Any] = field(default_factory=dict)
    #: By model, why example rows did not show that it works.
    doubts: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key = uuid.uuid4().bytes
        self._users = 0
        self._changed = threading.Condition()

    @property
    def sources(self) -> dict[str, Version]:
        """Of the models that are in folders of versions."""
        members = (pair for group, choice in self.choices.items() for pair in zip(group, choice, strict=True))
        return {name: one for (section, name), one in members if section == "models" and isinstance(one, Version)}

    def version_of(self, unit: Any) -> Any:
        """What runs for a chain or a node of the plans."""
        return self.programs.get(unit) or self.nodes.get(unit, unit)

    def model_versions(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self.models[name].version for name in names}

    def table_versions(self, names: Iterable[str]) -> dict[str, str]:
        return {name: version for name in names if (version := self.tables[name].version)}

    def use(self, change: int) -> None:
        with self._changed:
            self._users += change
            self._changed.notify_all()

    def wait_until_unused(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._users)


class Snapshots:
    """Holds the present snapshot, and knows which one each thread is working on."""

    def __init__(self) -> None:
        self.current = Snapshot()
        self.pinned = threading.local()
        self.lock = threading.RLock()

    def for_batch(self) -> Snapshot:
        return getattr(self.pinned, "snapshot", None) or self.current

    @contextmanager
    def pinning(self, snapshot: Snapshot) -> Iterator[None]:
        self.pinned.snapshot = snapshot
        try:
            yield
        finally:
            self.pinned.snapshot = None
