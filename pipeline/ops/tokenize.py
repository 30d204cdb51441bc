"""`tokenize`: text to a model's token ids."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from operator import attrgetter
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from headrace.pipeline.op import Batch, Op, Types, register
from headrace.pipeline.resources import Resources
from headrace.pipeline.sources import DownloadError
from headrace.schemas.columns import Array, Columns, ColumnType, Ragged

_DEFAULT_LIMIT = 512
# The tokenizer takes over 100 bytes for each character that it is given at once, even those that it cuts.
_GROUP_CHARACTERS = 1 << 19
# transformers writes 1e30 for a model whose limit it does not know.
_PLAUSIBLE_LIMIT = 1 << 24


@dataclass(frozen=True)
class TokenizeConfig:
    tokenizer: str
    max_length: Annotated[int, Field(ge=1)] | None = None
    dtype: Literal["int64", "int32"] = "int64"


@register("tokenize")
class Tokenize(Op[TokenizeConfig]):
    inputs = ("text",)
    outputs = ("input_ids", "attention_mask", "token_type_ids")

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        if (text := inputs["text"]) and text.dtype != "str":
            raise ValueError(f'"text" must be str, but is {text}')
        self.setup(resources)
        tokens = ColumnType(self.config.dtype, (-1,), lengths="tokens", max_length=self._limit)
        return {
            "input_ids": replace(tokens, padding=self._padding, bound=self._tokenizer.get_vocab_size()),
            "attention_mask": replace(tokens, is_mask=True),
            "token_type_ids": replace(tokens, bound=1),
        }

    def setup(self, resources: Resources) -> None:
        from tokenizers import Tokenizer

        file = resources.locate(self.config.tokenizer)
        try:
            self._tokenizer = tokenizer = Tokenizer.from_file(str(file.path))
        except Exception as error:
            raise ValueError(f"{self.config.tokenizer} is not a tokenizer.json: {error}") from None
        try:
            settings: dict[str, Any] = json.loads(file.sibling("tokenizer_config.json").path.read_bytes())
        except (ValueError, DownloadError):
            settings = {}
        model_limit = settings.get("model_max_length", _PLAUSIBLE_LIMIT)
        self._limit = self.config.max_length or (model_limit if model_limit < _PLAUSIBLE_LIMIT else _DEFAULT_LIMIT)
        if self._limit > model_limit:
            raise ValueError(f"max_length is {self._limit}, but the model takes at most {model_limit} tokens")
        if self._limit <= (special := tokenizer.num_special_tokens_to_add(False)):
            raise ValueError(f"max_length must be above {special}, the tokens that every text is given")
        self._padding = (tokenizer.padding or {}).get("pad_id", 0)
        with suppress(KeyError, TypeError):
            self._padding = tokenizer.token_to_id(settings["pad_token"]) or self._padding
        # A tokenizer.json may carry padding and truncation of its own, unrelated to the model's limit.
        tokenizer.no_padding()
        tokenizer.enable_truncation(self._limit)
        # Nearly every tokenizer gives a lone text type 0 throughout, which then need not be read row by row.
        self._has_types = any(tokenizer.encode("a").type_ids)

    def process(self, batch: Batch) -> Columns:
        texts = batch["text"]
        groups = np.fromiter(map(len, texts), np.int64, batch.rows).cumsum() // _GROUP_CHARACTERS
        bounds = pairwise([0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), batch.rows])
        encoded = [self._encode(texts[start:end]) for start, end in bounds]
        lengths, cut, values, types = map(np.concatenate, zip(*encoded, strict=True))
        if self.config.max_length is None:
            batch.reject(cut, f"text is over the model's {self._limit} tokens; max_length would cut it", "too_large")
        elif cut.any():
            batch.count("truncated", int(cut.sum()))
        ids = Ragged.from_lengths(values, lengths)
        return {
            "input_ids": ids,
            "attention_mask": Ragged(np.ones_like(values), ids.offsets),
            "token_type_ids": Ragged(types, ids.offsets),
        }

    def _encode(self, texts: Sequence[str]) -> tuple[Array, Array, Array, Array]:
        """Each text's length and whether it was cut, then all their ids and types."""
        encodings = self._tokenizer.encode_batch_fast(texts)
        lengths = np.fromiter(map(len, encodings), np.int64, len(texts))
        cut = lengths == self._limit
        cut[cut] = [bool(encodings[row].overflowing) for row in np.flatnonzero(cut).tolist()]

        def joined(field: str) -> Array:
            return np.fromiter(chain.from_iterable(map(attrgetter(field), encodings)), self.config.dtype, lengths.sum())

        ids = joined("ids")
        return lengths, cut, ids, joined("type_ids") if self._has_types else np.zeros_like(ids)
