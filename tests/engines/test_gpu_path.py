"""How the GPU is used, as the simulation sees it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace.pipeline import HeadraceError, Pipeline, RequestError
from headrace.pipeline.engines.cache import Cache
from headrace.pipeline.engines.engine import DeviceFault
from headrace.pipeline.engines.verify import measure
from tests.engines import services
from tests.engines.services import floats, one_model
from tests.simulation import kernels, simulated_gpu
from tests.support import minilm, models
from tests.support.english import english
from tests.support.processes import headrace


@pytest.fixture
def scorer(write_service, tmp_path):
    models.scorer(tmp_path / "scorer.onnx")
    return write_service(services.SCORER)


def test_minilm_returns_384_floats_a_row_with_one_wait_a_piece(write_service):
    text = minilm.SERVICE.read_text().replace("max_length: 256", "max_length: 32")
    file, texts = write_service(text.replace("precision: fp16", "max_rows: 4"), worker={"threads": 1}), english(20)
    with simulated_gpu() as machine, Pipeline.from_file(file, "embed") as run:
        machine.counts.clear()
        vectors = run({"text": texts})["embedding"]
        assert machine.counts["download bytes"] == 20 * 384 * 4
        assert machine.counts["host wait"] == sum(one.name == "encoder" for one in run.timings)
    np.testing.assert_allclose(vectors, minilm.each_alone(texts, max_length=32), atol=1e-5)


def test_new_shapes_allocate_nothing_and_replay_graphs(write_service, tiny_bert):
    with simulated_gpu() as machine, Pipeline.from_file(write_service(services.embedder(tiny_bert)), "main") as run:
        machine.counts.clear()
        for rows in range(1, 60, 3):
            run({"text": english(rows, seed=rows)})
        calls = {call for call in machine.counts if not call.endswith("bytes")}
    assert calls == {"upload", "record", "graph launch", "download", "host wait", "time_since"}


def test_tensorrt_rtx_gets_one_context_for_each_profile(write_service, tiny_bert):
    with (
        simulated_gpu("tensorrt_rtx") as machine,
        Pipeline.from_file(write_service(services.embedder(tiny_bert)), "main"),
    ):
        contexts = [one for one in machine.objects if type(one).__name__ == "IExecutionContext"]
        # Two threads, with two profiles for each of the encoder and the pooling, and one for normalize.
        assert len(contexts) == 2 * 5
        del contexts


def test_engines_run_plainly_where_capture_fails(scorer):
    with simulated_gpu(can_capture=False) as machine, Pipeline.from_file(scorer, "main") as run:
        np.testing.assert_allclose(run({"x": floats(70, 32)})["score"], models.scores(floats(70, 32)), atol=1e-5)
    assert not machine.counts["graph launch"]


def test_nodes_of_one_stage_overlap_and_each_has_its_own_device_time(write_service, tmp_path):
    services.ensemble_models(tmp_path)
    with simulated_gpu(), Pipeline.from_file(write_service(services.ENSEMBLE), "main") as run:
        run({"x": floats(3, 32)})
    one, two, joined, _ = run.timings
    assert [op.device_ns for op in (one, two, joined)] == [nodes * kernels.NODE_MS * 1e6 for nodes in (3, 3, 1)]
    assert two.start_ns < one.end_ns and one.start_ns < two.end_ns
    assert joined.start_ns >= max(one.end_ns, two.end_ns)


def test_a_service_that_will_not_fit_says_so_with_the_numbers(scorer):
    pattern = r"needs 0\.3 MiB .*0\.1 MiB for each of 4 threads.* 0\.2 MiB free of 0\.2 MiB; lower worker\.threads"
    with simulated_gpu(memory=200_000), pytest.raises(HeadraceError, match=pattern):
        Pipeline.from_file(scorer, "main")


def test_a_cuda_fault_is_no_rows_failure_and_does_not_pass(scorer, tmp_path):
    fault = tmp_path / "fault"
    with simulated_gpu(fault_file=fault), Pipeline.from_file(scorer, "main") as run:
        fault.touch()
        for _ in range(2):
            with pytest.raises(DeviceFault, match="illegal memory access"):
                run({"x": floats(200, 32)})
            fault.unlink(missing_ok=True)


def test_a_piece_that_tensorrt_refuses_fails_its_row_and_the_next_is_served(scorer):
    with simulated_gpu(can_capture=False) as machine, Pipeline.from_file(scorer, "main") as run:
        machine.refused_run = machine.counts["execute"] + 1
        with pytest.raises(RequestError, match=r'op_failed in "scorer".*could not be queued'):
            run({"x": floats(1, 32)})
        assert run({"x": floats(1, 32)})["score"].shape == (1, 1)


def test_the_gpu_is_chosen_by_index(write_service, scorer):
    file = write_service(services.SCORER, worker={"gpu": 1})
    with simulated_gpu(devices=2) as machine, Pipeline.from_file(file, "main"):
        assert machine.counts["device 1"] and not machine.counts["device 0"]
    with simulated_gpu(devices=1), pytest.raises(HeadraceError, match="no GPU 1: 1 visible"):
        Pipeline.from_file(file, "main")


def test_with_no_gpu_auto_takes_the_cpu_and_tensorrt_is_an_error(scorer):
    with simulated_gpu(devices=0):
        with Pipeline.from_file(scorer, "main") as run:
            run({"x": floats(1, 32)})
        assert run.timings[0].device_ns is None
        with pytest.raises(HeadraceError, match="no CUDA-capable device"):
            Pipeline.from_file(scorer, "main", "tensorrt")


def test_an_unsupported_operator_is_named_and_never_falls_to_the_cpu(write_service, tmp_path):
    text = one_model(tmp_path, "(float[n, 2, 2] x) => (float[n] y) {y = Det(x)}", "{dtype: float32, shape: [2, 2]}")
    with simulated_gpu(), pytest.raises(HeadraceError, match="the operator Det is not supported"):
        Pipeline.from_file(write_service(text), "main")


def test_a_model_of_ml_operators_stays_on_the_cpu_beside_one_on_the_gpu(write_service, tmp_path):
    services.ensemble_models(tmp_path)
    graph = "(float[n, 32] x) => (float[n, 1] score) {score = ai.onnx.ml.LinearRegressor<coefficients = [%s]>(x)}"
    models.save(tmp_path / "two.onnx", graph % ", ".join(["1.0"] * 32))
    with simulated_gpu(), Pipeline.from_file(write_service(services.ENSEMBLE), "main") as run:
        np.testing.assert_allclose(run({"x": floats(3, 32)})["both"][:, 1], floats(3, 32).sum(axis=1), atol=1e-5)
    assert {op.name for op in run.timings if op.device_ns is None} == {"two"}


def test_a_varying_length_with_no_limit_is_refused_at_start(write_service, tmp_path):
    text = one_model(tmp_path, "(float[n, t] x) => (float[n, t] y) {y = Relu(x)}", "{dtype: float32, shape: [-1]}")
    with simulated_gpu(), pytest.raises(HeadraceError, match=r'model "only" .* needs a max_length'):
        Pipeline.from_file(write_service(text), "main")


def test_a_type_that_tensorrt_would_narrow_is_refused(write_service, tmp_path):
    text = one_model(tmp_path, "(double[n] x) => (float[n] y) {y = Cast<to = 1>(x)}", "float64")
    with simulated_gpu(), pytest.raises(HeadraceError, match=r'treats "x" .* as float32, not float64'):
        Pipeline.from_file(write_service(text), "main")


def test_one_label_may_differ_but_not_two():
    want = np.arange(12)
    assert [measure("y", want + (want < wrong), want, 0.02).passes for wrong in range(3)] == [True, True, False]


def builds(file):
    with simulated_gpu() as machine:
        Pipeline.from_file(file, "main").close()
    return machine.counts["build"]


def test_a_plan_is_built_once_and_again_when_what_it_depends_on_changes(write_service, scorer, tmp_path):
    assert [builds(scorer), builds(scorer)] == [1, 0]
    models.scorer(tmp_path / "scorer.onnx", seed=5)
    assert builds(scorer) == 1
    for change in ("max_rows: 32", "max_rows: 64, precision: fp16"):
        assert builds(write_service(services.SCORER.replace("max_rows: 64", change))) == 1


def test_changed_external_weights_make_a_plan_stale(scorer, tmp_path):
    import onnx

    model = onnx.load(tmp_path / "scorer.onnx")
    onnx.save(model, tmp_path / "scorer.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    assert [builds(scorer), builds(scorer)] == [1, 0]
    (tmp_path / "weights").write_bytes(b"\0\0\0\0" + (tmp_path / "weights").read_bytes()[4:])
    assert builds(scorer) == 1


@pytest.mark.parametrize("digest_too", [False, True], ids=["damaged", "refused-by-tensorrt"])
def test_a_bad_cached_plan_is_rebuilt(scorer, tmp_path, digest_too):
    import hashlib

    builds(scorer)
    (plan,) = (tmp_path / "cache").rglob("*.plan")
    plan.write_bytes(b"junk" if digest_too else plan.read_bytes().replace(b"64", b"65"))
    if digest_too:
        plan.with_suffix(".sha256").write_text(hashlib.sha256(b"junk").hexdigest())
    assert [builds(scorer), builds(scorer)] == [1, 0]


def test_workers_that_share_a_cache_build_once(tmp_path):
    started, built = threading.Barrier(6), []

    def build():
        built.append(1)
        return np.random.default_rng(0).bytes(20 << 20)

    def get(_):
        started.wait()
        return Cache(tmp_path).entry("model", "key", build).get()

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(get, range(6)))) == len(built) == 1


def test_a_cache_that_cannot_be_written_only_costs_time(write_service, scorer):
    assert builds(write_service(services.SCORER, worker={"plan_cache": "scorer.onnx/plans"})) == 1


def simulated(*arguments, **settings):
    return headrace(*arguments, module="tests.simulation", env={"SIMULATION": json.dumps(settings)})


def test_verify_prints_each_outputs_error_and_fails_past_the_tolerance(write_service, tiny_bert, tmp_path):
    file, samples = write_service(services.embedder(tiny_bert, "precision: fp16")), tmp_path / "samples.jsonl"
    samples.write_text("\r\n\r\n".join(json.dumps({"text": text}) for text in english(9)), encoding="utf-8-sig")
    passed, failed = simulated("verify", file, "--inputs", samples), simulated("verify", file, "--tolerance", "1e-7")
    assert passed.returncode == 0, passed.stderr
    assert "ok      unit.y: error 0.00" in passed.stdout and "over 30 buckets" in passed.stdout
    assert "ok      embedding: error 0.00" in passed.stdout and "over 9 samples" in passed.stdout
    assert failed.returncode == 1 and "FAILED  unit.y" in failed.stdout and "disagree" in failed.stderr


def test_verify_names_a_bad_sample_by_its_line(scorer, tmp_path):
    (tmp_path / "samples.jsonl").write_text('\n{"x": [1, 2]}\n')
    done = simulated("verify", scorer, "--inputs", tmp_path / "samples.jsonl")
    assert done.returncode == 2 and "samples.jsonl:2:" in done.stderr and "expected 32 values" in done.stderr


def test_a_worker_finds_the_plans_that_build_made(scorer):
    done = simulated("build", scorer)
    assert done.returncode == 0 and "built in" in done.stdout, done.stderr
    assert builds(scorer) == 0
