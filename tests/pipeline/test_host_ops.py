"""Categories and pairs of texts, through `Pipeline`."""

import pytest
from tokenizers import Tokenizer

from headrace.pipeline import Pipeline, RequestError, ServiceError


@pytest.fixture
def single(write_service):
    def load(op, inputs, config, outputs="y: only.y", reads="request"):
        node = f"only: {{op: {op}, reads: {reads}, config: {{{config}}}}}"
        text = f"workflows: {{main: {{inputs: {{{inputs}}}, nodes: {{{node}}}, outputs: {{{outputs}}}}}}}"
        return Pipeline.from_file(write_service(text), "main")

    return load


@pytest.mark.parametrize(("config", "numbers"), [("", [1, 3, 2]), (", first: 1, unknown: 0", [2, 0, 3])])
def test_a_vocabulary_numbers_categories_and_unknown_ones(single, tmp_path, config, numbers):
    (tmp_path / "kinds.txt").write_bytes("\ufeffa\r\nb c \r\n7\r\n\r\n".encode())
    with single("vocabulary", "x: str", f"file: kinds.txt{config}") as run:
        assert run({"x": ["b c", "A", "7"]})["y"].tolist() == numbers and run.timings[0].counts == {"unknown": 1}
    with single("vocabulary", "x: int64", "values: [5, 7], unknown: reject") as run:
        assert run({"x": [7]})["y"].tolist() == [1]
        with pytest.raises(RequestError, match="not in the vocabulary"):
            run({"x": [6]})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("values: [a, a]", '"a" is listed twice'),
        ("values: [no]", "quote words"),
        ("file: gap.txt", "line 2 of gap.txt is empty"),
        ("", "either values or file"),
    ],
)
def test_a_doubtful_vocabulary_is_refused(single, tmp_path, config, message):
    (tmp_path / "gap.txt").write_text("a\n\nb\n")
    with pytest.raises(ServiceError, match=message):
        single("vocabulary", "x: str", config)


def test_labels_name_one_number_or_several(single):
    with single("labels", "x: {dtype: int64, shape: [2]}", "values: [a, b, c]") as run:
        assert run({"x": [[2, 0], [1, 1]]})["y"] == [["c", "a"], ["b", "b"]]
        with pytest.raises(RequestError, match="at row 1: there are only 3 labels"):
            run({"x": [[0, 0], [0, -1]]})


def test_the_second_text_of_a_pair_is_windowed_with_the_first_in_each(single, tiny_bert):
    tokenizer = Tokenizer.from_file(str(tiny_bert / "tokenizer.json"))
    tokenizer.enable_truncation(12, stride=1, strategy="only_second")
    question, passage = "is the", "the name of the class is not the value of a function in an object"
    windows = [whole := tokenizer.encode(question, passage), *whole.overflowing]
    config = f"tokenizer: {tiny_bert}/tokenizer.json, max_length: 12, overflow: window, overlap: 1, max_windows: 9"
    with single(
        "tokenize", "q: str, p: str", config, "span: only.span", "{text: request.q, text_pair: request.p}"
    ) as run:
        (spans,) = run({"q": [question], "p": [passage]})["span"]
        assert spans.tolist() == [[one.offsets[4][0], one.offsets[-2][1]] for one in windows] and len(spans) > 1
        for inputs, message in [((passage, "a"), "no room"), ((question, passage * 9), "max_windows")]:
            with pytest.raises(RequestError, match=f"too_large.*{message}"):
                run({"q": [inputs[0]], "p": [inputs[1]]})


def test_a_pair_is_cut_as_the_tokenizer_would_cut_it(single, tiny_bert):
    tokenizer = Tokenizer.from_file(str(tiny_bert / "tokenizer.json"))
    tokenizer.enable_truncation(12)
    pairs = [("the " * first, "a " * second) for first in range(13) for second in range(13)]
    config = f"tokenizer: {tiny_bert}/tokenizer.json, max_length: 12"
    with single(
        "tokenize", "text: str, text_pair: str", config, "ids: only.input_ids, types: only.token_type_ids"
    ) as run:
        made = run({"text": [first for first, _ in pairs], "text_pair": [second for _, second in pairs]})
        assert len(run({"text": ["the " * 100_000], "text_pair": ["a " * 100_000]})["ids"][0]) == 12
    for ids, types, expected in zip(made["ids"], made["types"], tokenizer.encode_batch(pairs), strict=True):
        assert (ids.tolist(), types.tolist()) == (expected.ids, expected.type_ids)
