"""Files that a service names: beside its file, or on the Hugging Face Hub."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from headrace.pipeline.engines.cache import Cache
from headrace.schemas.errors import HeadraceError

log = logging.getLogger(__name__)


class DownloadError(HeadraceError):
    pass


class _Absent(ValueError):
    """The Hub has the repository, and says that this file is not in it."""


@dataclass(frozen=True)
class File:
    path: Path
    #: The commit of a file from the Hub, the number of one in a folder of versions, and "1" for any other.
    version: str = "1"
    repository: str | None = None
    path_in_repository: str = ""

    def sibling(self, name: str) -> "File":
        """A file in the same folder and version. Raises `ValueError` if there is none."""
        if self.repository is None:
            return _local(self.path.parent / name)
        return _from_hub(self.repository, PurePosixPath(self.path_in_repository).parent / name, self.version)

    def optional_sibling(self, name: str, cache: Cache) -> "File | None":
        """Hugging Face's own libraries, too, go on without such a file where the Hub is out of reach."""
        if self.repository is None:
            return self.sibling(name) if (self.path.parent / name).is_file() else None

        def exists() -> bool:
            try:
                return bool(self.sibling(name))
            except _Absent:
                return False

        try:
            # A commit's files never change, and a restart must not need the network to learn that one is absent.
            key = [self.repository, self.version, self.path_in_repository, name]
            return self.sibling(name) if cache.finding("hub", key, bool, exists) else None
        except (DownloadError, ValueError) as error:
            log.warning("going on without a file that may not exist", extra={"because": str(error)})
            return None

    def in_version(self, name: str) -> "File":
        """A file in this model's folder, or for the Hub, in its repository. Raises `ValueError` if there is none."""
        if self.repository is None:
            return _local(self.path.parent / name)
        return _from_hub(self.repository, PurePosixPath(name), self.version)


def in_model(source: str) -> tuple[str, str] | None:
    """The model and the file that a `model://` address names."""
    if not source.startswith("model://"):
        return None
    name, _, path = source.removeprefix("model://").partition("/")
    if not path or path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError("expected model://NAME/FILE, with a file inside that model's folder")
    return name, path


def locate(source: str, folder: Path) -> File:
    """Raises `ValueError` for a file that does not exist, and `DownloadError` for one out of reach."""
    if "://" not in source:
        return _local(folder / source)
    if match := re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?/(.+)", source):
        return _from_hub(match[1], PurePosixPath(match[3]), match[2] and unquote(match[2]))
    raise ValueError("expected a path, hf://OWNER/REPO/PATH, hf://OWNER/REPO@REVISION/PATH or model://NAME/FILE")


def _local(path: Path) -> File:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    return File(path)


def _from_hub(repository: str, name: PurePosixPath, revision: str | None) -> File:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    address = f"hf://{repository}/{name}"
    # A copy on disk is used without asking the Hub, so a restart needs no network.
    found = try_to_load_from_cache(repository, str(name), revision=revision)
    missing = f"the Hub has no {address}; for a private one, set HF_TOKEN"
    if not isinstance(found, str):
        log.info("downloading", extra={"source": address})
        try:
            found = hf_hub_download(repository, str(name), revision=revision)
        except errors.RevisionNotFoundError:
            raise ValueError(f"{repository} has no revision {revision}") from None
        except errors.RemoteEntryNotFoundError:
            raise _Absent(missing) from None
        except errors.RepositoryNotFoundError:
            raise ValueError(missing) from None
        except Exception as error:
            # A mirror may say so without the Hub's own headers.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                raise _Absent(missing) from None
            raise DownloadError(
                f"could not download {address} ({type(error.__cause__ or error).__name__}). Check that this "
                "machine reaches huggingface.co and has disk space, set HF_ENDPOINT to a mirror, or copy "
                "~/.cache/huggingface from a machine that has the file."
            ) from error
    path = Path(found)
    return File(path, path.parents[len(name.parts) - 1].name, repository, str(name))
