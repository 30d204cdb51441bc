"""`tokenize`: text to a model's token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, compress, count, cycle, islice, pairwise
from math import inf
from operator import attrgetter
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from headrace.pipeline.engines.examination.examples import TEXTS
from headrace.pipeline.op import Batch, Op, Types, register, require_type
from headrace.pipeline.ops.tokenizer_files import TokenizerFiles, read_tokenizer
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import Array, Columns, ColumnType, Examples, Ragged, Windows, concatenate

_DEFAULT_LIMIT = 512
_MOST_REPEATS = 8
# The tokenizer takes over 100 bytes for each character that it is given at once, even those that it cuts.
_GROUP_CHARACTERS = 1 << 19


@dataclass(frozen=True)
class TokenizeConfig:
    tokenizer: str
    max_length: Annotated[int, Field(ge=1)] | None = None
    dtype: Literal["int64", "int32"] = "int64"
    overflow: Literal["cut", "window"] = "cut"
    #: The tokens that each window shares with the one before.
    overlap: Annotated[int, Field(ge=0)] = 0
    max_windows: Annotated[int, Field(ge=1, le=1 << 20)] = 4096
    #: Where position_ids start. By default, as the model's config.json implies.
    first_position: Annotated[int, Field(ge=0)] | None = None

    def __post_init__(self) -> None:
        if self.overlap and self.overflow != "window":
            raise ValueError("overlap needs overflow: window")


@register("tokenize")
class Tokenize(Op[TokenizeConfig]):
    inputs = ("text",)
    optional_inputs = ("text_pair",)
    outputs = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
    optional_outputs = ("position_ids",)

    @property
    def expands(self) -> bool:
        return self.config.overflow == "window"

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        require_type(inputs, "text", "str")
        require_type(inputs, "text_pair", "str")
        self.input_types, is_pair = inputs, "text_pair" in inputs
        self.setup(resources)
        files, tokenizer = self._files, self._tokenizer
        if (room := self._limit - tokenizer.num_special_tokens_to_add(is_pair) - is_pair) <= self.config.overlap:
            raise ValueError(f"max_length leaves room for {room} tokens of text, which must be more than the overlap")
        tokens = ColumnType(self.config.dtype, (-1,), "tokens", self._limit, pads_left=files.pads_left)
        types = {
            "input_ids": replace(tokens, padding=files.pad_id, bound=tokenizer.get_vocab_size()),
            "attention_mask": replace(tokens, is_mask=True),
            "token_type_ids": replace(tokens, bound=1 + max(tokenizer.encode("a", "a" if is_pair else None).type_ids)),
        }
        if (first := self._first_position) is not None:
            types["position_ids"] = replace(tokens, padding=max(first - 1, 0), bound=first + self._limit)
        key = f"{files.digest} {is_pair} {files.cuts_left} {first}"
        types = {
            name: replace(kind, examples=Examples(f"{name} of {key}", partial(self._examples, name)))
            for name, kind in types.items()
        }
        return types | ({"span": ColumnType("int64", (2,))} if self.expands else {})

    def withheld(self) -> Mapping[str, str]:
        reason = (
            "this vocabulary is RoBERTa's, whose positions start at 2, but other models use it too; put the model's "
            "config.json beside the tokenizer, or set first_position"
        )
        return {"position_ids": reason} if self._first_position is None else {}

    def setup(self, resources: Resources) -> None:
        # Its instances share one tokenizer, which any number of threads may call.
        if is_first := "files" not in self.common:
            self.common["files"] = read_tokenizer(resources.locate(self.config.tokenizer), resources.backends.cache)
        self._files: TokenizerFiles = self.common["files"]
        config, files = self.config, self._files
        self._tokenizer = tokenizer = files.tokenizer
        self._limit = config.max_length or files.sentence_limit or files.model_limit or _DEFAULT_LIMIT
        if config.max_length and config.max_length > (most := max(files.model_limit or inf, files.sentence_limit or 0)):
            raise ValueError(f"max_length is {self._limit}, but the model takes at most {most} tokens")
        if self._limit <= (special := tokenizer.num_special_tokens_to_add(False)):
            raise ValueError(f"max_length must be above {special}, the tokens that every text is given")
        self._first_position = files.first_position if config.first_position is None else config.first_position
        # To cut a pair, the tokenizer would keep every combination of what it cuts off each text.
        if is_first and not self.expands and "text_pair" not in self.input_types:
            tokenizer.enable_truncation(self._limit, direction="left" if files.cuts_left else "right")
        # Nearly every tokenizer gives a lone text type 0 throughout, which then need not be read row by row.
        self._has_types = any(tokenizer.encode("a").type_ids)

    def process(self, batch: Batch) -> Columns:
        texts, pairs = batch["text"], batch.get("text_pair")
        sizes = sum(np.fromiter(map(len, one), np.int64, batch.rows) for one in (texts, pairs) if one)
        bounds = pairwise(
            [0, *(np.flatnonzero(np.diff(np.cumsum(sizes) // _GROUP_CHARACTERS)) + 1).tolist(), batch.rows]
        )
        encode = self._windows if self.expands else self._whole
        groups = [encode(batch, start, texts[start:end], pairs and pairs[start:end]) for start, end in bounds]
        return {name: concatenate([group[name] for group in groups]) for name in groups[0]}

    def _whole(self, batch: Batch, start: int, texts: Sequence[str], pairs: Sequence[str] | None) -> Columns:
        encodings: list[Any] = self._tokenizer.encode_batch_fast(
            list(zip(texts, pairs, strict=True)) if pairs else texts
        )
        lengths = np.fromiter(map(len, encodings), np.int64, len(texts))
        full = np.flatnonzero(lengths >= self._limit).tolist()
        cut = [row for row in full if lengths[row] > self._limit or encodings[row].overflowing]
        for row in cut if pairs else ():
            encodings[row], lengths[row] = self._cut(encodings[row], self._limit), self._limit
        if self.config.max_length is None and not self._files.is_sentence_model:
            for row in cut:
                batch.fail(
                    start + row, "too_large", f"text is over the model's {self._limit} tokens; max_length would cut it"
                )
        elif cut:
            batch.count("truncated", len(cut))
        types = map(attrgetter("type_ids"), encodings) if pairs or self._has_types else None
        return self._columns(lengths, map(attrgetter("ids"), encodings), types)

    def _cut(self, encoding: Any, length: int) -> SimpleNamespace:
        """Of a pair, the longer text first, as Hugging Face's tokenizers do."""
        sequences = encoding.sequence_ids
        sizes = [sequences.count(0), sequences.count(1)]
        room = max(length - (len(sequences) - sum(sizes)), 0)
        shorter = int(sizes[0] > sizes[1])
        sizes[shorter] = min(sizes[shorter], room // 2)
        sizes[1 - shorter] = room - sizes[shorter]
        left = {None: count(len(sequences), -1), 0: count(sizes[0], -1), 1: count(sizes[1], -1)}
        step = -1 if self._files.cuts_left else 1
        kept = [next(left[sequence]) > 0 for sequence in sequences[::step]][::step]
        return SimpleNamespace(ids=list(compress(encoding.ids, kept)), type_ids=list(compress(encoding.type_ids, kept)))

    def _examples(self, output: str, lengths: Sequence[int]) -> list[Array]:
        """Real text, cut to exactly these lengths."""

        @cache
        def encoded(number: int) -> Any:
            words = cycle(" ".join([*TEXTS[number:], *TEXTS[:number]]).split())
            first, rest = (" ".join(islice(words, size)) for size in (8, max(lengths)))
            texts = (first, rest) if "text_pair" in self.input_types else (f"{first} {rest}",)
            return self._tokenizer.encode(*texts)

        cut = [self._cut(encoded(at % len(TEXTS)), length) for at, length in enumerate(lengths)]
        # A length may be below that of the special tokens alone.
        ids = [np.resize(one.ids[-length:], length).tolist() for one, length in zip(cut, lengths, strict=True)]
        types = [np.resize(one.type_ids[-length:], length).tolist() for one, length in zip(cut, lengths, strict=True)]
        return list(self._columns(lengths, ids, types)[output])

    def _windows(self, batch: Batch, start: int, texts: Sequence[str], pairs: Sequence[str] | None) -> Columns:
        """Of a pair, the second text is cut into windows, and the first is repeated in each."""
        encodings = self._tokenizer.encode_batch(list(zip(texts, pairs, strict=True)) if pairs else texts)
        ids, types, spans, counts = [], [], [], []
        for row, encoding in enumerate(encodings, start):
            own_ids, own_types, offsets = encoding.ids, encoding.type_ids, encoding.offsets
            body = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence == bool(pairs)]
            first, end = (body[0], body[-1] + 1) if body else (0, 0)
            room = self._limit - (len(own_ids) - (end - first))
            step = room - self.config.overlap
            starts = range(first, max(end - self.config.overlap, first + 1), max(step, 1))
            # Or a short request could ask for a great many long windows.
            cramped = step < 1 or (len(starts) > 1 and room < self._limit // _MOST_REPEATS)
            if cramped or len(starts) > self.config.max_windows:
                reason = "text leaves no room for text_pair" if cramped else "the text needs more than max_windows"
                batch.fail(row, "too_large", reason)
                starts = range(0)
            for left in starts:
                right = min(left + room, end)
                ids.append(own_ids[:first] + own_ids[left:right] + own_ids[end:])
                types.append(own_types[:first] + own_types[left:right] + own_types[end:])
                spans.append((offsets[left][0], offsets[right - 1][1]) if body else (0, 0))
            counts.append(len(starts))
        columns = {**self._columns(list(map(len, ids)), ids, types), "span": np.array(spans, np.int64).reshape(-1, 2)}
        return {name: Windows(column, np.cumsum([0, *counts])) for name, column in columns.items()}

    def _columns(self, lengths: Any, ids: Iterable[list[int]], types: Iterable[list[int]] | None) -> Columns:
        def joined(rows: Iterable[list[int]]) -> Array:
            return np.fromiter(chain.from_iterable(rows), self.config.dtype, int(np.sum(lengths)))

        column = Ragged.from_lengths(values := joined(ids), lengths)
        made = {
            "attention_mask": np.ones_like(values),
            "token_type_ids": np.zeros_like(values) if types is None else joined(types),
        }
        if self._first_position is not None:
            made["position_ids"] = self._positions(column, self._first_position)
        return {"input_ids": column} | {name: Ragged(own, column.offsets) for name, own in made.items()}

    def _positions(self, ids: Ragged, first: int) -> Array:
        positions: Array = np.arange(first, first + len(ids.values), dtype=ids.values.dtype)
        positions -= np.repeat(ids.offsets[:-1].astype(positions.dtype), ids.lengths)
        # RoBERTa does not count a pad token that the text itself spells out.
        if first == self._files.pad_id + 1 > 1 and (pads := ids.values == self._files.pad_id).any():
            seen = np.concatenate([[0], pads.cumsum()])
            positions -= (seen[1:] - np.repeat(seen[ids.offsets[:-1]], ids.lengths)).astype(positions.dtype)
            positions[pads] = self._files.pad_id
        return positions
