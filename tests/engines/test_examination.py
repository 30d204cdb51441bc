"""Models that are not what they declare, and exports whose rows are not first."""

import logging

import numpy as np
import onnx
import pytest

from headrace.pipeline import Pipeline, RequestError, ServiceError
from headrace.pipeline.engines.examination import examine
from tests.engines import services
from tests.engines.services import floats, one_model
from tests.support import minilm, models
from tests.support.processes import headrace

FOUR = "{dtype: float32, shape: [4]}"
TEXTS = ["the name of the class is not the value", "the", "a function", "in an object of the class"]
TABLE = models.weights(600, 4)
MASKED = "(int64[n, t] input_ids, int64[n, t] attention_mask)"
# Each reads a mask. The first takes the last position, and the second lets padding into its mean.
LAST = f"{MASKED} => (float[n, 4] y) {{vectors = Gather(table, input_ids) y = Gather<axis = 1>(vectors, last)}}"
LEAKY = f"{MASKED} => (float[n, 4] y) {{v = Gather(table, input_ids) y = ReduceMean<axes = [1], keepdims = 0>(v)}}"


def pieces(run):
    return sorted(one.rows for one in run.timings if one.name == "only")


def text_model(folder, tiny_bert, graph, model="", **weights):
    models.save(folder / "model.onnx", graph, **({"table": TABLE, "last": np.array(-1)} | weights))
    return f"""
models: {{only: {{source: model.onnx, max_rows: 8, {model}}}}}
worker: {{threads: 1}}
workflows:
  main:
    inputs: {{text: str}}
    nodes:
      tokens: {{op: tokenize, reads: request, config: {{tokenizer: {tiny_bert}/tokenizer.json, max_length: 48}}}}
      only: {{op: infer, reads: tokens, config: {{model: only}}}}
    outputs: {{y: only.y}}
"""


def ids_of(texts, tiny_bert):
    return [one.ids for one in minilm.load_tokenizer(tiny_bert / "tokenizer.json").encode_batch(texts)]


def test_a_model_that_reads_the_last_position_is_padded_on_the_left(backend, write_service, tmp_path, tiny_bert):
    graph = LAST.replace("last)", "before_last)")
    text = text_model(tmp_path, tiny_bert, graph, before_last=np.array(-2))
    with Pipeline.from_file(write_service(text.replace("max_rows", "min_length: 2, max_rows")), "main", backend) as run:
        np.testing.assert_allclose(run({"text": TEXTS})["y"], [TABLE[ids[-2]] for ids in ids_of(TEXTS, tiny_bert)])
    assert sum(one.padding for one in run.timings) > 0


def test_a_model_that_padding_leaks_into_is_not_padded(backend, write_service, tmp_path, tiny_bert):
    texts = TEXTS * 2
    with Pipeline.from_file(write_service(text_model(tmp_path, tiny_bert, LEAKY)), "main", backend) as run:
        made = run({"text": texts})["y"]
    np.testing.assert_allclose(made, [TABLE[ids].mean(axis=0) for ids in ids_of(texts, tiny_bert)], atol=1e-6)
    assert pieces(run) == [2] * 4


@pytest.mark.parametrize("end", ["float[n, 2] y) {y = Softmax(scores)", "int64[n, 1] y) {y = ArgMax<axis = 1>(scores)"])
def test_a_classifier_that_is_sure_of_every_example_does_not_hide_what_padding_does(
    backend, write_service, tmp_path, tiny_bert, end
):
    output, last = end.split("{")
    graph = f"""{MASKED} => ({output} {{
        vectors = Gather(table, input_ids) word = Gather<axis = 1>(vectors, last) scores = Add(word, bias) {last}
    }}"""
    table, ((*_, rare, _),) = TABLE[:, :2].copy(), ids_of(["="], tiny_bert)
    table[rare] = 0, 90
    weights = {"table": table, "last": np.array(-2), "bias": np.float32([40, 0])}
    with Pipeline.from_file(write_service(text_model(tmp_path, tiny_bert, graph, **weights)), "main", backend) as run:
        assert run({"text": ["the =", "the name of a"]})["y"][:, -1].round().tolist() == [1, 0]


def test_a_built_plan_is_examined_too(tensorrt, write_service, tmp_path, tiny_bert):
    text = text_model(tmp_path, tiny_bert, LEAKY)
    Pipeline.from_file(write_service(text), "main", tensorrt).close()
    (plan,) = (tmp_path / "cache").rglob("*.plan")
    with Pipeline.from_file(write_service(text.replace("model.onnx", str(plan))), "main", tensorrt) as run:
        made = run({"text": TEXTS})["y"]
    np.testing.assert_allclose(made, [TABLE[ids].mean(axis=0) for ids in ids_of(TEXTS, tiny_bert)], atol=1e-6)


def test_first_token_never_reads_padding(backend, write_service, tmp_path, tiny_bert):
    graph = f"""{MASKED} => (float[n, t, 4] y) {{
        vectors = Gather(table, input_ids) end = Gather<axis = 1>(vectors, ends) y = Add(vectors, end)
    }}"""
    text = text_model(tmp_path, tiny_bert, graph, ends=np.array([-1])).replace("{y: only.y}", "{y: first.y}")
    text = text.replace("    outputs", "      first: {op: first_token, reads: {x: only.y}}\n    outputs")
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        made = run({"text": TEXTS})["y"]
    np.testing.assert_allclose(made, [TABLE[ids[0]] + TABLE[ids[-1]] for ids in ids_of(TEXTS, tiny_bert)], atol=1e-6)


MIXING = """(float[n, 4] x) => (float[n, 4] y, float[n, 4] own) {
    mean = ReduceMean<axes = [0]>(x) y = Add(x, mean) own = Relu(x)
}"""


def test_only_an_output_that_mixes_rows_makes_them_run_alone(backend, write_service, tmp_path):
    x = floats(5, 4)
    with Pipeline.from_file(write_service(one_model(tmp_path, MIXING, FOUR)), "main", backend) as run:
        np.testing.assert_allclose(run({"x": x})["y"], 2 * x)
    assert pieces(run) == [1] * 5
    with Pipeline.from_file(write_service(one_model(tmp_path, MIXING, FOUR, ["own"])), "main", backend) as run:
        np.testing.assert_allclose(run({"x": x})["own"], x.clip(0))
    assert pieces(run) == [5]


def test_a_reduction_over_the_batch_is_found_although_no_example_shows_it(write_service, tmp_path):
    graph = """(float[n, 4] x) => (float[n, 4] y) {
        most = ReduceMax<keepdims = 0>(x) is_bytes = Greater(most, limit)
        less = Div(x, limit) y = Where(is_bytes, less, x)
    }"""
    with Pipeline.from_file(write_service(one_model(tmp_path, graph, FOUR, limit=np.float32(100))), "main") as run:
        assert run({"x": [[1] * 4, [200] * 4]})["y"][:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("sizes", ["steps, batch", "s0, s1"])
def test_a_time_major_model_is_given_its_rows_on_the_second_dimension(backend, write_service, tmp_path, sizes):
    graph = f"(float[{sizes}] x) => (float[{sizes}] y) {{y = CumSum(x, zero)}}"
    text = one_model(
        tmp_path, graph, "{dtype: float32, shape: [-1]}", model="max_length: 40, max_rows: 4", zero=np.array(0)
    )
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        assert [row.tolist() for row in run({"x": [[1, 2, 3], [4, 5, 6], [7]]})["y"]] == [[1, 3, 6], [4, 9, 15], [7]]
    assert pieces(run) == [1, 2]


def test_a_model_of_years_is_examined_on_years(write_service, tmp_path):
    graph = "(float[n, 4] x) => (float[n, 4] y) {since = Sub(x, first) y = Sqrt(since)}"
    with Pipeline.from_file(write_service(one_model(tmp_path, graph, FOUR, first=np.float32(1900))), "main") as run:
        assert run({"x": [[2000] * 4] * 3})["y"].tolist() == [[10] * 4] * 3 and pieces(run) == [3]


def test_a_model_whose_weights_are_nan_is_refused(write_service, tmp_path):
    text = one_model(tmp_path, "(float[n, 4] x) => (float[n, 3] y) {y = MatMul(x, w)}", FOUR, w=W * np.nan)
    with pytest.raises(ServiceError, match='"y" is NaN or infinity on every example row'):
        Pipeline.from_file(write_service(text), "main")


def test_a_slower_way_is_told_by_check_and_once_in_the_log(write_service, tmp_path, caplog):
    file = write_service(one_model(tmp_path, MIXING, FOUR))
    why = 'a row\'s "y" changes with the rows beside it'
    assert f"slower: it runs one row at a time, because {why}" in headrace("check", file).stdout
    with caplog.at_level(logging.INFO), Pipeline.from_file(file, "main", "onnxruntime") as run:
        run({"x": floats(3, 4)})
        run.reload()
    said = [(one.model, one.because) for one in caplog.records if "slower" in one.message]
    assert said == [("only", why)]


def test_check_is_silent_about_a_model_that_runs_in_the_fastest_way(write_service, tiny_bert):
    printed = headrace("check", write_service(services.embedder(tiny_bert))).stdout
    assert "is valid" in printed and "slower" not in printed


def test_a_verdict_is_kept_until_the_model_changes(write_service, tmp_path, monkeypatch):
    opened, probe = [], examine.probe
    monkeypatch.setattr(examine, "probe", lambda model: opened.append(model.name) or probe(model))
    file = write_service(services.SCORER)
    for seed, runs in ((0, 1), (0, 1), (1, 2)):
        models.scorer(tmp_path / "scorer.onnx", seed)
        Pipeline.from_file(file, "main", "onnxruntime").close()
        assert len(opened) == runs


def test_a_model_that_mixes_rows_and_cannot_run_one_alone_is_refused(write_service, tmp_path):
    text = one_model(tmp_path, MIXING.replace("[n,", "[8,"), FOUR)
    with pytest.raises(ServiceError, match=r"only\.y.* changes with the rows beside it.* can't run one row alone"):
        Pipeline.from_file(write_service(text), "main")


@pytest.mark.parametrize("least", [0.5, -100], ids=["some hits", "a hit for every example"])
def test_a_table_of_hits_for_the_whole_batch_goes_to_each_row_alone(write_service, tmp_path, least):
    graph = """(float[n, 1] x) => (float[n] y) {
        flat = Reshape(x, any) hit = Greater(flat, least) y = Compress(flat, hit)
    }"""
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [1]}", any=np.array([-1]), least=np.float32(least))
    with Pipeline.from_file(write_service(text), "main", "onnxruntime") as run:
        assert [row.tolist() for row in run({"x": [[3], [-200], [2]]})["y"]] == [[3], [], [2]]


W = models.weights(4, 3)
LAYOUTS = {
    "squeezed": ("(float[n, 4] x) => (float[n] y) {a = MatMul(x, one) y = Squeeze(a)}", lambda x: x @ W[:, 0], 9),
    "squeezed, then used": (
        "(float[n, 4] x) => (float[n, 3] y) {a = MatMul(x, w) b = Squeeze(a) y = Concat<axis = 1>(b)}",
        lambda x: x @ W,
        9,
    ),
    "rows second": ("(float[n, 4] x) => (float[3, n] y) {a = MatMul(x, w) y = Transpose(a)}", lambda x: x @ W, 9),
    "rows second, squeezed": (
        "(float[n, 4] x) => (float[3, n] y) {a = MatMul(x, w) b = Transpose(a) y = Squeeze(b)}",
        lambda x: x @ W,
        9,
    ),
    "flattened": ("(float[n, 4] x) => (float[n] y) {a = MatMul(x, w) y = Reshape(a, flat)}", lambda x: x @ W, 1),
    "fixed at 4": ("(float[4, 4] x) => (float[4, 3] y) {y = MatMul(x, w)}", lambda x: x @ W, 4),
    "fixed at 4, rows second": ("(float[4, 4] x) => (float[4, 4] y) {y = Transpose(x)}", lambda x: x, 4),
    "rows second in the input": (
        "(float[4, n] x) => (float[n, 3] y) {a = Transpose(x) y = MatMul(a, w)}",
        lambda x: x @ W,
        9,
    ),
    "no rows at all": ("(float[4] x) => (float[3] y) {y = MatMul(x, w)}", lambda x: x @ W, 1),
}


@pytest.mark.parametrize(("graph", "answer", "largest"), LAYOUTS.values(), ids=list(LAYOUTS))
def test_rows_are_found_wherever_the_export_has_them(backend, write_service, tmp_path, graph, answer, largest):
    text = one_model(tmp_path, graph, FOUR, model="max_rows: 16", w=W, one=W[:, :1], flat=np.array([-1]))
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        for rows in (1, 2, 3, 9):
            np.testing.assert_allclose(
                run({"x": floats(rows, 4)})["y"], answer(floats(rows, 4)), atol=5e-3, strict=True
            )
    assert max(pieces(run)) == largest


def test_a_rewritten_model_finds_its_weight_files_in_both_precisions(backend, write_service, tmp_path):
    for precision in ("fp32", "fp16"):
        text = one_model(tmp_path, LAYOUTS["rows second"][0], FOUR, model=f"precision: {precision}", w=W)
        model = onnx.load(tmp_path / "model.onnx")
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=precision, size_threshold=0)
        with Pipeline.from_file(write_service(text), "main", backend) as run:
            np.testing.assert_allclose(run({"x": floats(5, 4)})["y"], floats(5, 4) @ W, atol=5e-3)


def test_rows_run_together_only_where_they_agree_on_a_scalar_input(backend, write_service, tmp_path):
    graph = "(float[n, 4] x, float rate) => (float[n, 4] y) {y = Div(x, rate)}"
    text = one_model(tmp_path, graph, f"{FOUR}, rate: float32", model="max_rows: 16")
    x, rates = floats(6, 4), np.float32([8, 2, 8, 8, 4, 2])
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        np.testing.assert_allclose(run({"x": x, "rate": rates})["y"], x / rates[:, None])
    assert pieces(run) == [1, 2, 3]


@pytest.mark.parametrize(("hop", "frames"), [(320, 49), (7000, 3)])
def test_a_size_that_follows_the_length_slowly_is_not_taken_for_a_fixed_one(write_service, tmp_path, hop, frames):
    graph = f"(float[n, 1, t] x) => (float[n, 1, frames] y) {{y = Conv<strides = [{hop}]>(x, kernel)}}"
    kernel = np.ones((1, 1, 400), np.float32)
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [1, -1]}", model="min_length: 400", kernel=kernel)
    with Pipeline.from_file(write_service(text), "main", "onnxruntime") as run:
        made = run({"x": [np.ones((1, 400)), np.ones((1, 16_000))]})["y"]
    assert [row.tolist() for row in made] == [[[400]], [[400] * frames]]


def test_a_row_past_the_models_table_of_positions_is_too_large(write_service, tmp_path, tiny_bert):
    graph = f"""{MASKED} => (float[n, t, 4] y) {{
        vectors = Gather(table, input_ids) length = Shape<start = 1>(input_ids)
        places = Slice(positions, zero, length) y = Add(vectors, places)
    }}"""
    text = text_model(tmp_path, tiny_bert, graph, positions=floats(30, 4), zero=np.array([0]))
    with Pipeline.from_file(write_service(text), "main", "onnxruntime") as run:
        assert len(run({"text": ["the " * 28]})["y"][0]) == 30
        with pytest.raises(RequestError, match=r"too_large.* longer than 30"):
            run({"text": ["the " * 29]})


def test_a_model_that_fails_on_all_real_text_is_refused(write_service, tmp_path, tiny_bert):
    with pytest.raises(ServiceError, match=r"fails on every example of these inputs.*out of data bounds"):
        Pipeline.from_file(write_service(text_model(tmp_path, tiny_bert, LEAKY, table=TABLE[:2])), "main")


def test_a_model_that_takes_no_generated_row_is_served_a_row_at_a_time(write_service, tmp_path):
    graph = "(int64[n] x) => (float[n, 4] y) {ids = Sub(x, first) y = Gather(table, ids)}"
    text = one_model(tmp_path, graph, "int64", table=TABLE, first=np.array(9000))
    with Pipeline.from_file(write_service(text), "main", "onnxruntime") as run:
        assert run({"x": [9000, 9007]})["y"].tolist() == TABLE[[0, 7]].tolist() and pieces(run) == [1, 1]


# The second feature's ids follow the first's in one table, and the third has a table of its own.
FEATURES = """(int64[n, 3] x) => (float[n, 3, 4] y) {
    shared = Gather<axis = 1>(x, first_two) moved = Add(shared, offsets) a = Gather(table, moved)
    own = Gather<axis = 1>(x, third) b = Gather(small, own) y = Concat<axis = 1>(a, b)
}"""


@pytest.mark.parametrize(
    ("stray", "most"), [([0, 100, 0], 599), ([0, 0, 5], 4), ([0, 0, -1], 4), ([1 << 40, 0, 0], 599)]
)
def test_an_id_outside_a_table_is_a_bad_request(backend, write_service, tmp_path, stray, most):
    weights = {"first_two": np.array([0, 1]), "third": np.array([2]), "offsets": np.array([0, 500])}
    text = one_model(tmp_path, FEATURES, "{dtype: int64, shape: [3]}", table=TABLE, small=TABLE[:5], **weights)
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        assert run({"x": [[499, 99, 4]]})["y"].tolist() == [TABLE[[499, 599, 4]].tolist()]
        with pytest.raises(RequestError, match=f'bad_request in "only" at row 2: .* the ids 0 to {most}'):
            run({"x": [[1, 1, 1], [2, 2, 2], stray, [3, 3, 3]]})


def test_an_id_outside_either_dimension_of_a_table_is_a_bad_request(backend, write_service, tmp_path):
    graph = "(int64[n, 2] x) => (float[n] y) {y = GatherND(table, x)}"
    with Pipeline.from_file(
        write_service(one_model(tmp_path, graph, "{dtype: int64, shape: [2]}", model="max_rows: 4", table=TABLE)),
        "main",
        backend,
    ) as run:
        assert run({"x": [[599, 3]]})["y"] == TABLE[599, 3]
        for stray in ([600, 0], [0, 4], [-1, 0]):
            with pytest.raises(RequestError, match="bad_request"):
                run({"x": [stray]})


def test_a_token_that_the_model_has_no_vector_for_is_a_bad_request(backend, write_service, tmp_path, tiny_bert):
    tokenizer = minilm.load_tokenizer(tiny_bert / "tokenizer.json")
    table = TABLE[: tokenizer.get_vocab_size()]
    tokenizer.add_tokens(["zyzzyva"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    graph = f"{MASKED} => (float[n, t, 4] y) {{y = Gather(table, input_ids)}}"
    text = text_model(tmp_path, tmp_path, graph, table=table)
    with Pipeline.from_file(write_service(text), "main", backend) as run, pytest.raises(RequestError) as raised:
        run({"text": ["the class", "the zyzzyva"]})
    assert (raised.value.code, raised.value.row) == ("bad_request", 1)


def test_a_plan_that_reads_ids_must_be_told_its_tables_size(tensorrt, write_service, tmp_path):
    graph = "(int64[n] x) => (float[n, 4] y) {y = Gather(table, x)}"
    text = one_model(tmp_path, graph, "int64", model="max_rows: 4", table=TABLE)
    Pipeline.from_file(write_service(text), "main", tensorrt).close()
    text = text.replace("model.onnx", str(*(tmp_path / "cache").rglob("*.plan")))
    with pytest.raises(ServiceError, match=r"can't be seen.* ids: \{x: N\}"):
        Pipeline.from_file(write_service(text), "main", tensorrt)
    with Pipeline.from_file(write_service(text.replace("max_rows: 4", "ids: {x: 600}")), "main", tensorrt) as run:
        assert run({"x": [599]})["y"].tolist() == [TABLE[599].tolist()]
        with pytest.raises(RequestError, match=r"bad_request .* at row 1: .*0 to 599"):
            run({"x": [0, 600]})
