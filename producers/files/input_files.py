"""Requests' inputs from JSON Lines, CSV, plain text or a folder, read as they are needed."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from headrace.producers.files.cells import Cells
from headrace.producers.files.csv_rows import find_header, plain_heading, read_rows
from headrace.schemas.errors import RequestError, ServiceError
from headrace.schemas.inputs import read_inputs
from headrace.schemas.service.workflow_spec import InputSpec

Specs: TypeAlias = Mapping[str, InputSpec]
#: Where a request came from, and its inputs or what is wrong with them.
Entry: TypeAlias = tuple[str, dict[str, Any] | ValueError]

_FORMS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_MAX_CELL_CHARACTERS = 1 << 26
_MAX_SAMPLES = 10_000


def read_entries(source: Path, form: str | None, specs: Specs) -> Iterator[Entry]:
    """A mistake in one line is that line's entry. One in the whole file is a `ServiceError`."""
    if source.is_dir():
        yield from _folder(source, specs)
        return
    piped = str(source) == "-"
    form = form or ("jsonl" if piped else _FORMS.get(source.suffix.lower()))
    name = "<stdin>" if piped else str(source)
    try:
        # Bytes that are not UTF-8 survive as surrogates, so that only their own line fails.
        options: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": ""}
        # Not sys.stdin: Python aborts at exit if another thread is still reading that.
        with open(0 if piped else source, closefd=not piped, **options) as lines:
            if form is None:
                raise ServiceError(f"{name}: can't tell its format from its name; add --format jsonl, csv or text")
            first = lines.readline()
            if "\0" in first:
                raise ServiceError(f"{name} is not UTF-8 text; save it as UTF-8")
            if form == "jsonl" and first.lstrip().startswith("["):
                raise ServiceError(f"{name} is a JSON array, not JSON Lines; jq -c '.[]' converts it")
            yield from {"jsonl": _json_lines, "csv": _csv, "text": _text}[form](name, chain([first], lines), specs)
    except OSError as error:
        raise ServiceError(f"can't read {name}: {error.strerror}") from None


def read_samples(source: Path, form: str | None, specs: Specs) -> list[dict[str, Any]]:
    """The first requests of a file, all of which must be good."""
    samples = []
    for place, content in islice(read_entries(source, form, specs), _MAX_SAMPLES):
        if isinstance(content, ValueError):
            raise ServiceError(f"{place}: {content}")
        samples.append(content)
    if not samples:
        raise ServiceError(f"{source} holds no requests")
    return samples


def _entry(place: str, read: Callable[..., dict[str, Any]], *content: Any) -> Entry:
    try:
        return place, read(*content)
    except UnicodeError:
        return place, ValueError("this is not UTF-8 text; save the file as UTF-8")
    except RequestError as error:
        return place, ValueError(error.failure.message)
    except (ValueError, msgspec.DecodeError, RecursionError, OSError) as error:
        return place, ValueError(str(error))


def _each_line(name: str, lines: Iterable[str], read: Callable[[bytes], dict[str, Any]]) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _entry(f"{name}:{number}", lambda text: read(text.rstrip("\r\n").encode()), line)


def _json_lines(name: str, lines: Iterable[str], specs: Specs) -> Iterator[Entry]:
    def read(line: bytes) -> dict[str, Any]:
        if not line.lstrip().startswith(b"{"):
            raise ValueError("expected one JSON object a line; for other input, add --format text or csv")
        columns = read_inputs(msgspec.json.decode(line), specs, None, json=True)
        return {key: column[0] for key, column in columns.items()}

    return _each_line(name, lines, read)


def _text(name: str, lines: Iterable[str], specs: Specs) -> Iterator[Entry]:
    return _each_line(name, lines, _as_only_input("plain text", specs))


def _folder(folder: Path, specs: Specs) -> Iterator[Entry]:
    read = _as_only_input("a folder", specs)
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            yield _entry(str(path), lambda file: read(file.read_bytes()), path)


def _as_only_input(source: str, specs: Specs) -> Callable[[bytes], dict[str, Any]]:
    (name, spec), *others = specs.items()
    if others or spec.type.numeric or spec.shape:
        raise ServiceError(f"{source} feeds one str or bytes input, but the workflow takes {_describe(specs)}")
    return lambda content: {name: content.decode("utf-8-sig") if spec.dtype == "str" else content}


def _csv(name: str, lines: Iterable[str], specs: Specs) -> Iterator[Entry]:
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    lines = iter(lines)
    number, dialect, header = find_header(name, lines, specs)
    places, delimiter = {key: header.index(plain_heading(key)) for key in specs}, dialect["delimiter"]
    cells = Cells(delimiter)

    def read(row: list[str]) -> dict[str, Any]:
        "".join(row).encode()
        if len(row) <= max(places.values()) or any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f'expected {len(header)} cells, got {len(row)}; quote any that holds "{delimiter}"')
        columns = read_inputs(
            {key: cells.read(key, row[at], specs[key]) for key, at in places.items()}, specs, None, True
        )
        return {key: column[0] for key, column in columns.items()}

    for offset, row in read_rows(lines, dialect):
        if isinstance(row, csv.Error):
            yield f"{name}:{number + offset}", ValueError(f"not valid CSV, as from a stray quote: {row}")
        elif any(cell.strip() for cell in row) or (row == [""] and len(header) == 1):
            yield _entry(f"{name}:{number + offset}", read, row)


def _describe(specs: Specs) -> str:
    return ", ".join(f"{name} ({spec.type})" for name, spec in specs.items())
