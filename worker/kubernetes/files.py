"""How each file that a service names reaches its pods: in the ConfigMap, on a volume, or in the Secret."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from headrace.schemas.errors import ServiceError
from headrace.schemas.service.source import Where
from headrace.worker.kubernetes.objects import digest
from headrace.worker.kubernetes.plugin_files import plugin_files
from headrace.worker.kubernetes.secrecy import HIDDEN, is_config, is_secret_file
from headrace.worker.kubernetes.settings import Settings
from headrace.worker.kubernetes.template import Template

SERVICE, DATA, SECRETS, CACHE = map(PurePosixPath, ("/service", "/data", "/secrets", "/cache"))

# A ConfigMap may hold 1 MiB, but `kubectl apply` copies it into an annotation, and those may hold 256 KiB.
_MAX_BYTES = 240 << 10
_FILE_OPTIONS = {("tokenize", "tokenizer"), ("vocabulary", "file"), ("labels", "file")}
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "sentence_bert_config.json")
_NAME_OPTIONS = {("infer", "model"), ("lookup", "table")}


class Files:
    def __init__(self, template: Template, settings: Settings) -> None:
        self._template, self._folder = template, _normal(template.source.folder)
        #: By their keys in the Secret.
        self.secret: dict[str, Path] = {}
        #: The paths that the image must have, or the volume if they are under its folder.
        self.absolute: list[str] = []
        self._moved: dict[Where, str] = {}
        data = dict(self._sort_paths())
        own = {*self._plugins(), *_included(settings.include)}
        #: The folder whose layout the ConfigMap and the volume keep.
        self.root = Path(os.path.commonpath([self._folder, *(path.parent for path in (*own, *data.values()))]))
        self.service_file = SERVICE / self._folder.relative_to(self.root) / "service.yaml"
        data = {where: path for where, path in data.items() if path not in own}
        #: What the user must put on the volume.
        self.on_volume: list[Path] = []
        small = None if settings.data_claim else _with_companions(data.values())
        if small is None or not self._pack(own | small):
            self.on_volume = sorted(set(data.values()))
            self._moved |= {where: str(DATA / path.relative_to(self.root)) for where, path in data.items()}
            if not self._pack(own):
                largest = max(own or [Path(template.source.name)], key=lambda path: path.stat().st_size)
                raise ServiceError(
                    f"the service file, its plugins and included files take over {_MAX_BYTES >> 10} KiB, too much for "
                    f"a ConfigMap. The largest is {largest}: put it in the image, or on the volume at {DATA}"
                )
        named = any(PurePosixPath(path).is_relative_to(DATA) for path in self.absolute)
        self.needs_volume = bool(self.on_volume or settings.data_claim or named)

    def _sort_paths(self) -> Iterator[tuple[Where, Path]]:
        """Yields the models, tables and ops' files that lie with the service file."""
        for where in self._template.texts:
            text, key = self._template.known(where) or "", str(where[-1])
            text = self._beside_its_model(text) if is_config(where) else text
            if not text or HIDDEN in text or "://" in text:
                continue
            path, absolute = _normal(self._folder / text), text.startswith("/")
            if where == ("worker", "plan_cache"):
                if not absolute:
                    self._moved[where] = str(CACHE / "plans")
                    continue
            elif where[0] not in ("workflows", "endpoints") and key.endswith("_file"):
                # Something else renews such a token, in a place of its own.
                if not (absolute and key == "token_file"):
                    self._to_secret(where, path)
                    continue
            elif not self._is_data(where, text, path):
                continue
            elif is_config(where) and self._option(where) not in _FILE_OPTIONS and _is_secret(key, path):
                self._to_secret(where, path)
                continue
            if absolute:
                self.absolute.append(text)
            else:
                yield where, path

    def _beside_its_model(self, text: str) -> str:
        """A folder of versions travels whole, but a model that is one file has to be sent its `model://` files."""
        name, _, file = text.removeprefix("model://").partition("/")
        source = text.startswith("model://") and self._template.known(("models", name, "source"))
        return str(PurePosixPath(source).parent / file) if source and (self._folder / source).is_file() else text

    def _option(self, where: Where) -> tuple[str, str]:
        return self._template.service.file.workflows[str(where[1])].nodes[str(where[3])].op, str(where[5])

    def _is_data(self, where: Where, text: str, path: Path) -> bool:
        if not is_config(where):
            return where[::2] in (("models", "source"), ("tables", "source"))
        if (option := self._option(where)) in _FILE_OPTIONS or text.startswith(f"{DATA}/"):
            return True
        if option in _NAME_OPTIONS or option[1] == "values":
            return False
        # Only the op knows what its text means, and a word may be a folder's name by chance.
        # Unlike pathlib's, these tests take text that is too long for a path.
        is_folder = re.search(r"\w/|/\w", text) and not text.startswith("/") and os.path.isdir(path)  # noqa: PTH112
        return bool(is_folder) or os.path.isfile(path)  # noqa: PTH113

    def _to_secret(self, where: Where, path: Path) -> None:
        key = secret_key(where)
        self.secret[key], self._moved[where] = path, str(SECRETS / key)

    def _plugins(self) -> Iterator[Path]:
        for index, plugin in enumerate(self._template.service.file.plugins):
            if plugin.startswith("/"):
                self.absolute.append(plugin)
                continue
            with self._template.source.blame(("plugins", index), f'plugin "{plugin}"'):
                yield from map(_normal, plugin_files(plugin, self._folder))

    def _pack(self, files: set[Path]) -> bool:
        """Fill the ConfigMap, and say whether it all fits."""
        itself = self._folder / self.service_file.name
        files = files - {itself, _normal(Path(self._template.source.name))}
        if sum(path.stat().st_size for path in files) > _MAX_BYTES:
            return False
        contents = {itself: self._template.for_pods(self._moved).encode()} | {one: _read(one) for one in sorted(files)}
        #: The ConfigMap's `data` and `binaryData`, and each key's path in its volume.
        self.config: dict[str, dict[str, str]] = {}
        self.items: dict[str, str] = {}
        for path, content in contents.items():
            key = _key(name := path.relative_to(self.root).as_posix())
            if name.startswith(".."):
                raise ServiceError(f"Kubernetes mounts no file whose name starts with two dots; rename {path}")
            section, value = _encoded(content)
            self.items[key], self.config.setdefault(section, {})[key] = name, value
        return _size(self.config) <= _MAX_BYTES


def secret_key(where: Where) -> str:
    return _key(".".join(map(str, where)))


def _key(name: str) -> str:
    key = re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip(".")[-200:]
    return key if key == name else f"{digest(name)}-{key}"


def _normal(path: Path) -> Path:
    """With no `..`, but with its links, since the service file goes by their names."""
    return Path(os.path.normpath(path.absolute()))


def _read(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ServiceError(f"can't read {path}: {error.strerror}") from None
    if re.search(rb"PRIVATE KEY-----(\s|\\n)+\w", content):
        raise ServiceError(f"{path} holds a private key, which would be printed; name it in an option such as key_file")
    return content


def _is_secret(option: str, path: Path) -> bool:
    return path.is_file() and is_secret_file(option, path.name)


def _included(paths: Iterable[Path]) -> Iterator[Path]:
    for path in map(_normal, paths):
        if not path.exists():
            raise ServiceError(f"--include: there is no {path}")
        for file in path.rglob("*") if path.is_dir() else [path]:
            hidden = any(part.startswith((".", "__pycache__")) for part in file.relative_to(path).parts)
            if file.is_file() and not hidden:
                yield file


def _with_companions(paths: Iterable[Path]) -> set[Path] | None:
    """None where a ConfigMap won't do: a folder is watched for versions, and a model may have weights beside it."""
    files = set()
    for path in paths:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            return None
        if path.suffix == ".onnx" and b"location" in _read(path):
            return None
        files.add(path)
        if path.suffix == ".json":
            files.update(filter(Path.is_file, map(path.with_name, _TOKENIZER_FILES)))
            # So common a name may be anything's.
            if (config := path.with_name("config.json")).is_file() and b'"model_type"' in _read(config):
                files.add(config)
    return files


def _encoded(content: bytes) -> tuple[str, str]:
    try:
        return "data", content.decode()
    except UnicodeError:
        return "binaryData", base64.b64encode(content).decode()


def _size(config: Mapping[str, object]) -> int:
    """As kubectl writes it, which spends six bytes on each of < > and &."""
    text = json.dumps(config)
    return len(text) + 5 * sum(map(text.count, "<>&"))
