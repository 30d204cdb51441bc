"""A CSV file's header and rows, as people and spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from headrace.schemas.errors import ServiceError

_HEADER_WITHIN_LINES = 20


def read_rows(lines: Iterator[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """With each row's first line. A quote that never closes fails its own line, and gives back those after it."""
    again: deque[str] = deque()
    taken: list[str] = []

    def supply() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line

    number = 1
    while True:
        try:
            for row in csv.reader(supply(), strict=True, **dialect):
                # Many TSV files quote nothing, and there a quote at the start of two cells would join the rows between.
                if len(taken) > 1 and dialect["delimiter"] == "\t" and any("\t" in cell for cell in row):
                    raise csv.Error("a quoted cell runs across rows")
                yield number, row
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            yield number, error
            number += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def find_header(name: str, lines: Iterator[str], columns: Iterable[str]) -> tuple[int, dict[str, Any], list[str]]:
    """The first line that names every column. Titles and empty rows may stand above it."""
    wanted = missing = list(map(plain_heading, columns))
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        for delimiter in ",;\t|":
            header = list(map(plain_heading, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            missing = min(missing, [key for key in wanted if key not in header], key=len)
            if not missing:
                for key in (key for key in wanted if header.count(key) > 1):
                    raise ServiceError(f'{name}:{number}: two columns are named "{key}"')
                return number, {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}, header
    raise ServiceError(
        f"{name}: no header in its first {_HEADER_WITHIN_LINES} lines has a column for {', '.join(missing)}"
    )


def plain_heading(heading: str) -> str:
    return "_".join(heading.casefold().replace("-", " ").split())
