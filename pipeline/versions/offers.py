"""The versions of a service's models and tables that exist, and which of those go together."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from pathlib import Path

from headrace.pipeline.tables.format import read_info
from headrace.pipeline.tables.opening import open_store
from headrace.pipeline.tables.store import Store
from headrace.pipeline.versions.folders import Version, versions_in
from headrace.pipeline.versions.snapshot import Choice, Group
from headrace.pipeline.versions.sources import File, locate
from headrace.schemas.service.service import Service


class Offers:
    """Its methods raise `ValueError`, and `StoreDown`."""

    def __init__(self, service: Service, stack: ExitStack) -> None:
        self._service = service
        self._stack = stack
        self._stores: dict[str, Store] = {}

    def group_of(self, section: str, name: str) -> Group:
        file = self._service.file
        names = next((names for names in file.together if name in names), None)
        return (
            tuple(("models" if one in file.models else "tables", one) for one in names) if names else ((section, name),)
        )

    def choices(self, group: Group) -> list[Choice]:
        """Best first."""
        if len(group) == 1:
            return [(version,) for version in self._versions(*group[0])]
        numbered = []
        for section, name in group:
            if (versions := self._versions(section, name)) == [None]:
                raise ValueError(f'"{name}" is listed under together, so its source must be a folder of versions')
            numbered.append({number_of(version): version for version in reversed(versions)})
        shared = sorted(set(numbered[0]).intersection(*numbered), reverse=True)
        return [tuple(own[number] for own in numbered) for number in shared]

    def why_none(self, group: Group) -> str:
        if len(group) > 1:
            found = {name: sorted(map(number_of, self._versions(section, name))) for section, name in group}
            listing = "; ".join(f"{name} has {', '.join(map(str, own)) or 'none'}" for name, own in found.items())
            return f"{' and '.join(found)} are served together, but share no version: {listing}"
        ((section, name),) = group
        if section == "tables":
            return f"it has no version yet; make one with: headrace table load {self._service.source.name} {name} INPUT"
        pinned = self._service.file.models[name].version
        return (
            f"the folder has no {'numbered version' if pinned is None else f'version {pinned}'}, such as 1/model.onnx"
        )

    def store(self, name: str) -> Store:
        if name not in self._stores:
            self._stores[name] = store = open_store(name, self._service.file.tables[name], self._service.source.folder)
            self._stack.callback(store.close)
        return self._stores[name]

    def model_file(self, name: str, version: Hashable) -> File:
        if not isinstance(version, Version):
            return locate(self._service.file.models[name].source, self._service.source.folder)
        files = sorted(file for file in version.path.iterdir() if file.suffix in (".onnx", ".plan"))
        if not (files := [file for file in files if file.stem == "model"] or files) or len(files) > 1:
            raise ValueError(f"{version.path} must hold one .onnx or .plan file, or one named model")
        return File(files[0], str(version.number))

    def _versions(self, section: str, name: str) -> Sequence[Hashable]:
        if section == "tables":
            return self.store(name).versions()
        spec = self._service.file.models[name]
        folder: Path = self._service.source.folder / spec.source
        if folder.is_dir():
            try:
                return [one for one in versions_in(folder) if spec.version in (None, one.number)]
            except OSError as error:
                raise ValueError(f"can't read {error.filename}: {error.strerror}") from None
        if spec.version is not None:
            raise ValueError("version needs a folder as its source; for the Hub, write hf://OWNER/REPO@REVISION/PATH")
        return [None]


def number_of(version: Hashable) -> int:
    """0 for what has no versions: a single file, or plain data."""
    if isinstance(version, Version):
        return version.number
    return read_info(version).version if version and isinstance(version, bytes) else 0
