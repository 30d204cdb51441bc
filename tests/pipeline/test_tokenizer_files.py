"""`tokenize` follows the files beside its tokenizer, as transformers and sentence-transformers do."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from headrace.pipeline import Pipeline, RequestError, ServiceError
from headrace.pipeline.engines.cache import Cache
from headrace.pipeline.ops.tokenizer_files import read_tokenizer
from headrace.pipeline.versions.sources import File

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "one", "two", "three", "four"]


@pytest.fixture
def tokenize(write_service, tmp_path):
    """With RoBERTa's first tokens, unless a test replaces tokenizer.json. Keyword arguments are further files."""
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "tokenizer.json"))

    def run(inputs, output="input_ids", options=None, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        node = {"op": "tokenize", "reads": "request", "config": {"tokenizer": "tokenizer.json"} | (options or {})}
        workflow = {"inputs": dict.fromkeys(inputs, "str"), "nodes": {"t": node}, "outputs": {"y": f"t.{output}"}}
        with Pipeline.from_file(write_service("{}", workflows={"main": workflow}), "main") as pipeline:
            return [row.tolist() for row in pipeline(inputs)["y"]]

    return run


def test_text_and_pairs_are_cut_on_the_tokenizers_side(tokenize, tiny_bert, tmp_path):
    shutil.copy(tiny_bert / "tokenizer.json", tmp_path)
    own = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    own.enable_truncation(9, direction="left")
    words = ["the", "name", "of", "a", "class", "is", "not", "in", "an", "object"]
    texts = [" ".join(words[:count]) for count in range(11)]
    pairs = [(first, second) for first in texts for second in texts[1:]]
    settings = {"options": {"max_length": 9}, "tokenizer_config": {"truncation_side": "left"}}
    assert tokenize({"text": texts}, **settings) == [one.ids for one in own.encode_batch(texts)]
    columns = {"text": [first for first, _ in pairs], "text_pair": [second for _, second in pairs]}
    assert tokenize(columns, **settings) == [one.ids for one in own.encode_batch(pairs)]


@pytest.mark.parametrize(
    ("files", "pad_id"),
    [
        ({"tokenizer_config": {"pad_token": "two"}, "config": {"pad_token_id": 6}}, 5),
        ({"tokenizer_config": {"pad_token": {"content": "two"}}}, 5),
        ({"tokenizer_config": {"pad_token": "<s>"}, "config": {"pad_token_id": 6}}, 0),
        ({"special_tokens_map": {"pad_token": "one"}}, 4),
        ({"tokenizer_config": {"pad_token": None}, "config": {"pad_token_id": 6}}, 6),
    ],
)
def test_the_pad_token_is_found_wherever_it_is_recorded(tokenize, tmp_path, files, pad_id):
    tokenize({"text": ["one"]}, **files)
    assert read_tokenizer(File(tmp_path / "tokenizer.json"), Cache(tmp_path)).pad_id == pad_id


def test_a_sentence_model_cuts_at_its_own_limit_where_others_refuse(tokenize):
    long = {"text": ["ONE two three four"]}
    with pytest.raises(RequestError, match="too_large"):
        tokenize(long, tokenizer_config={"model_max_length": 3})
    assert tokenize(long, sentence_bert_config={"max_seq_length": 2, "do_lower_case": True}) == [[4, 5]]
    assert tokenize(long, options={"max_length": 3}) == [[4, 5, 6]]


def test_positions_start_where_the_models_family_starts_them(tokenize):
    texts, padded = {"text": ["one two", "", "one <pad> two"]}, {"pad_token": "<pad>"}
    with pytest.raises(ServiceError, match=r"position_ids.*config\.json beside the tokenizer, or set first_position"):
        tokenize(texts, "position_ids", tokenizer_config=padded)
    assert tokenize(texts, "position_ids", {"first_position": 7}) == [[7, 8], [], [7, 8, 9]]
    assert tokenize(texts, "position_ids", config={"model_type": "xlm-roberta"}) == [[2, 3], [], [2, 1, 3]]
    assert tokenize(texts, "position_ids", config={"model_type": "bert"}) == [[0, 1], [], [0, 1, 2]]


def test_an_op_that_names_no_inputs_is_not_handed_positions(write_service, tiny_bert):
    ops = """
@register("names")
class Names(Op):
    def process(self, batch):
        return {"y": [list(batch)] * batch.rows}
"""
    text = f"""workflows: {{main: {{inputs: {{text: str}}, outputs: {{y: names.y}}, nodes: {{
        tokens: {{op: tokenize, reads: request, config: {{tokenizer: {tiny_bert}/tokenizer.json}}}},
        names: {{op: names, reads: tokens}}}}}}}}"""
    with Pipeline.from_file(write_service(text, ops), "main") as run:
        assert run({"text": ["a"]})["y"] == [["input_ids", "attention_mask", "token_type_ids"]]


def test_a_restart_asks_the_hub_for_nothing_not_even_for_files_that_it_lacks(tokenize, monkeypatch, caplog):
    options = {"tokenizer": "hf://Xenova/all-MiniLM-L6-v2/tokenizer.json"}
    first, asked = tokenize({"text": ["hello"]}, options=options), []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *arguments, **_: asked.append(arguments))
    assert tokenize({"text": ["hello"]}, options=options) == first == [[101, 7592, 102]] and not asked
