"""`vocabulary` and `labels`: from categories to their numbers, and back."""

from collections import Counter
from dataclasses import dataclass
from itertools import repeat
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator

from headrace.pipeline.op import Batch, Op, Types, register
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import Columns, ColumnType


def _category(value: object) -> str:
    if type(value) not in (str, int):
        raise ValueError('expected text; quote words such as "no" and numbers such as "1.10"')
    return str(value)


@dataclass(frozen=True)
class Listing:
    values: tuple[Annotated[str, BeforeValidator(_category)], ...] = ()
    #: With one on each line.
    file: str | None = None

    def __post_init__(self) -> None:
        if bool(self.values) == bool(self.file):
            raise ValueError("give either values or file")

    def read(self, resources: Resources) -> list[str]:
        if not self.file:
            return list(self.values)
        try:
            lines = [line.strip() for line in resources.path(self.file).read_text("utf-8-sig").rstrip().split("\n")]
        except UnicodeError:
            raise ValueError(f"{self.file} is not UTF-8 text") from None
        if "" in lines:
            raise ValueError(
                f"line {lines.index('') + 1} of {self.file} is empty, so the numbers after it are in doubt"
            )
        return lines


@dataclass(frozen=True)
class VocabularyConfig(Listing):
    #: By default, one more than the last category's number.
    unknown: int | Literal["reject"] | None = None
    first: int = 0


@register("vocabulary")
class Vocabulary(Op[VocabularyConfig]):
    inputs = ("x",)

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        if (x := inputs["x"]) and (x.shape or not x.dtype.startswith(("str", "int", "uint"))):
            raise ValueError(f'"x" must be str or an integer, but is {x}')
        self.setup(resources)
        return {"y": ColumnType("int64")}

    def setup(self, resources: Resources) -> None:
        categories, first = self.config.read(resources), self.config.first
        self._numbers = {category: number for number, category in enumerate(categories, first)}
        if len(self._numbers) < len(categories):
            raise ValueError(f'"{Counter(categories).most_common(1)[0][0]}" is listed twice')
        self._past = first + len(categories)

    def process(self, batch: Batch) -> Columns:
        x, unknown = batch["x"], self.config.unknown
        texts = map(str, x.tolist()) if isinstance(x, np.ndarray) else x
        numbers = np.fromiter(map(self._numbers.get, texts, repeat(self._past)), np.int64, batch.rows)
        if (strangers := numbers == self._past).any():
            batch.count("unknown", int(strangers.sum()))
            if unknown == "reject":
                batch.reject(strangers, "the category is not in the vocabulary")
            elif unknown is not None:
                numbers[strangers] = unknown
        return {"y": numbers}


@register("labels")
class Labels(Op[Listing]):
    inputs = ("x",)

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        if (x := inputs["x"]) and (len(x.shape) > 1 or x.varies or not x.dtype.startswith(("int", "uint", "bool"))):
            raise ValueError(f'"x" must be one integer or boolean, or a fixed number of them, but is {x}')
        self.setup(resources)
        return {"y": x and ColumnType("str", x.shape)}

    def setup(self, resources: Resources) -> None:
        self._labels = np.array(self.config.read(resources), object)

    def process(self, batch: Batch) -> Columns:
        numbers = batch["x"].astype(np.int64, casting="same_kind")
        outside = (numbers < 0) | (numbers >= len(self._labels))
        for row in np.flatnonzero(outside.reshape(batch.rows, -1).any(axis=1)).tolist():
            batch.fail(row, "op_failed", f"there are only {len(self._labels)} labels, numbered from 0")
        return {"y": self._labels[np.where(outside, 0, numbers)]}
