"""A tokenizer, with what its own libraries read from the files beside it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from headrace.pipeline.engines.cache import Cache
from headrace.pipeline.versions.sources import File

# transformers writes 1e30 for a model whose limit it does not know.
_PLAUSIBLE_LIMIT = 1 << 24
# These count positions from one past the pad token's id, as fairseq does.
_ROBERTAS = frozenset(
    {
        *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod", "data2vec-text"),
        *("mpnet", "longformer", "luke", "ibert", "esm", "markuplm", "lilt", "layoutlmv3"),
    }
)
_FAIRSEQ_TOKENS = ["<s>", "<pad>", "</s>"]


@dataclass(frozen=True)
class TokenizerFiles:
    #: It neither pads nor cuts.
    tokenizer: Any
    digest: str
    #: The most tokens that the model takes, if that is recorded.
    model_limit: int | None
    #: It is a sentence-transformers model, which cuts long text: at `sentence_limit`, if that is recorded.
    is_sentence_model: bool
    sentence_limit: int | None
    cuts_left: bool
    pads_left: bool
    pad_id: int
    #: None where the files don't tell.
    first_position: int | None


def read_tokenizer(file: File, cache: Cache) -> TokenizerFiles:
    from tokenizers import Tokenizer, normalizers

    try:
        tokenizer = Tokenizer.from_file(str(file.path))
    except Exception as error:
        raise ValueError(f"{file.path} is not a tokenizer.json: {error}") from None
    own, model, sentence = (
        _settings(file, name, cache) for name in ("tokenizer_config.json", "config.json", "sentence_bert_config.json")
    )
    padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
    # The lengths that a tokenizer.json carries are only those of the last call before it was saved.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if sentence.get("do_lower_case"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    tokenizer.encode_special_tokens = bool(own.get("split_special_tokens"))
    token = own.get("pad_token") or _settings(file, "special_tokens_map.json", cache).get("pad_token")
    token = token.get("content") if isinstance(token, dict) else token
    pad_ids = (token and tokenizer.token_to_id(token), padding.get("pad_id"), model.get("pad_token_id"), 0)
    pad_id = next(one for one in pad_ids if isinstance(one, int) and one >= 0)
    return TokenizerFiles(
        tokenizer,
        hashlib.sha256(file.path.read_bytes() + json.dumps(sentence).encode()).hexdigest(),
        _limit(own.get("model_max_length")),
        bool(sentence),
        _limit(sentence.get("max_seq_length")),
        own.get("truncation_side", truncation.get("direction")) == "left",
        own.get("padding_side", padding.get("direction")) == "left",
        pad_id,
        _first_position(tokenizer, model, pad_id),
    )


def _settings(file: File, name: str, cache: Cache) -> dict[str, Any]:
    if not (found := file.optional_sibling(name, cache)):
        return {}
    try:
        settings = json.loads(found.path.read_bytes())
    except ValueError as error:
        # So common a name may be anything's.
        if name == "config.json":
            return {}
        raise ValueError(f"{found.path} is not JSON: {error}") from None
    return settings if isinstance(settings, dict) else {}


def _limit(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 < value < _PLAUSIBLE_LIMIT else None


def _first_position(tokenizer: Any, model: dict[str, Any], pad_id: int) -> int | None:
    if "model_type" in model:
        return pad_id + 1 if model["model_type"] in _ROBERTAS else 0
    # Some BERTs have RoBERTa's vocabulary, so that alone does not tell.
    return None if list(map(tokenizer.id_to_token, range(3))) == _FAIRSEQ_TOKENS else 0
