"""One GPU: `Pipeline` beside the bare engine, a plain TensorRT loop and PyTorch, all in fp16 and without Kafka.

Usage: python -m benchmarks.gpu FOLDER minilm|resnet, on a folder that `gpu_models.write_services` has filled.
"""

import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import gpu_models
from headrace.pipeline import Pipeline
from headrace.pipeline.engines.gpu.builder import in_half_precision
from headrace.pipeline.engines.pieces import Rows
from headrace.schemas.columns import Ragged
from tests.support import minilm
from tests.support.english import english

ROUNDS = 3
TARGETS = {"Bare engine": 0.9, "Plain TensorRT": 2, "PyTorch": 2}
RANDOM_BATCHES = 10_000
DEVICE = "cuda"


class Text:
    workflow, peer_model, batch_sizes = "embed", "pooled.onnx", (32, 128, 512)

    def __init__(self, folder, count=60_000):
        self.rows, self.input = english(count), "text"
        self.tokenizer = minilm.load_tokenizer(folder / "tokenizer.json")
        self.module = gpu_models.Encoder(pooled=True, attention="sdpa")

    def tokens(self, texts):
        return [one.ids for one in self.tokenizer.encode_batch_fast(texts)]

    def feed(self, texts):
        return minilm.pad(self.tokens(texts))

    def order(self, rows):
        """By length in characters, as sentence-transformers sorts."""
        return np.argsort([len(text) for text in rows])

    def profile(self, size):
        return dict.fromkeys(gpu_models.TOKEN_INPUTS, ((1, 1), (size, 192), (size, 256)))

    def engine_inputs(self, chain, rows):
        ids = Ragged.from_rows([np.array(row) for row in self.tokens(rows)])
        ones = Ragged(np.ones_like(ids.values), ids.offsets)
        return {ref: ids if ref.endswith("input_ids") else ones for ref in chain.inputs}

    def host_stage(self):
        """Tokenising, and reading the ids into Python."""
        for start in range(0, len(self.rows), 8192):
            self.tokens(self.rows[start : start + 8192])


class Images:
    workflow, peer_model, batch_sizes = "classify", "resnet.onnx", (16, 64, 128)

    def __init__(self, folder, count=8192):
        self.rows, self.input = np.empty((count, 3, 224, 224), np.float32), "image"
        self.rows[:] = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
        self.rows *= np.linspace(0.5, 1.5, count, dtype=np.float32)[:, None, None, None]
        self.module = gpu_models.resnet().to(memory_format=torch.channels_last)

    def feed(self, images):
        return {"image": images}

    def order(self, rows):
        return None

    def profile(self, size):
        return {"image": [(rows, 3, 224, 224) for rows in (1, size, size)]}

    def engine_inputs(self, chain, rows):
        return dict.fromkeys(chain.inputs, rows)

    def host_stage(self):
        """Copying into a staging buffer, on one thread."""
        staging = np.empty_like(self.rows[:128])
        for start in range(0, len(self.rows), 128):
            np.copyto(staging[: len(self.rows) - start], self.rows[start : start + 128])


def pytorch(work, size):
    module = work.module.to(DEVICE).half()
    torch.backends.cudnn.benchmark = True

    @torch.inference_mode()
    def run(rows):
        order, outputs = work.order(rows), []
        rows = rows if order is None else [rows[index] for index in order]
        for start in range(0, len(rows), size):
            feed = [torch.from_numpy(array).to(DEVICE) for array in work.feed(rows[start : start + size]).values()]
            outputs.append(module(*(one.half() if one.is_floating_point() else one for one in feed)))
        joined = torch.cat(outputs).float().cpu().numpy()
        return joined if order is None else joined[np.argsort(order)]

    return run


@dataclass
class PlainTensorRT:
    """One stream, pageable memory, and batches in arrival order."""

    work: object
    gpu: object
    model: Path

    def __post_init__(self):
        trt, logger, cuda = self.gpu.library.trt, self.gpu.library.logger, self.gpu.device.cuda
        builder = trt.Builder(logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, content = trt.OnnxParser(network, logger), in_half_precision(self.model)
        assert parser.parse(content)
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        shapes = self.work.profile(max(self.work.batch_sizes))
        for name, sizes in shapes.items():
            profile.set_shape(name, *sizes)
        config.add_optimization_profile(profile)
        if self.gpu.library.is_rtx:
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        self.runtime = trt.Runtime(logger)
        self.engine = self.runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
        self.context, self.stream = self.engine.create_execution_context(), cuda.Stream()
        names = list(map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)))
        (self.output,) = set(names) - set(shapes)
        self.buffers = {name: cuda.mem_alloc(128 << 20) for name in names}
        for name, buffer in self.buffers.items():
            assert self.context.set_tensor_address(name, int(buffer))

    def at(self, size):
        cuda = self.gpu.device.cuda

        def run(rows):
            outputs = []
            for start in range(0, len(rows), size):
                for name, array in self.work.feed(rows[start : start + size]).items():
                    assert self.context.set_input_shape(name, array.shape)
                    cuda.memcpy_htod_async(self.buffers[name], array, self.stream)
                assert self.context.execute_async_v3(self.stream.handle)
                outputs.append(np.empty(tuple(self.context.get_tensor_shape(self.output)), np.float32))
                cuda.memcpy_dtoh_async(outputs[-1], self.buffers[self.output], self.stream)
                self.stream.synchronize()
            return np.concatenate(outputs)

        return run


def bare_engine(work, program, stack):
    """The model's own engine, replayed on one stream at Headrace's padded shapes, on data already on the GPU."""
    runner, call, pieces = program.open(stack), program.chain.calls[0], []
    for start in range(0, len(work.rows), 8192):
        rows = work.rows[start : start + 8192]
        pieces += Rows(program.chain, work.engine_inputs(program.chain, rows), len(rows)).cut(
            program.capacity, program.slack
        )
    runner.run(pieces[:1])
    print("CUDA graphs: {} of {} warmed shapes.".format(*runner.graphs))

    def run():
        for piece in pieces:
            runner._enqueue(call, program.bucket_for(piece.count, piece.length), piece.length, runner._streams[0])
        runner._settle()

    return run


def timed(run, *arguments):
    start = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start, result


def at_best_size(name, make, work):
    sample = work.rows[: len(work.rows) // 8]
    runs = {size: make(size) for size in work.batch_sizes}
    best = min(runs, key=lambda size: min(timed(runs[size], sample)[0] for _ in range(2)))
    return {f"{name}, batches of {best}": lambda: runs[best](work.rows)}


def memory_growth(work, headrace, cuda):
    random, free = np.random.default_rng(0), []
    for index in range(RANDOM_BATCHES):
        start, count = (
            random.integers(len(work.rows) // 2),
            int(2 ** random.uniform(0, 8 if work.input == "text" else 4)),
        )
        headrace(work.rows[start : start + count])
        if index % 100 == 0:
            free.append(cuda.mem_get_info()[0])
    return free[0] - min(free)


def main(folder, name):
    work = {"minilm": Text, "resnet": Images}[name](folder)
    with ExitStack() as stack:
        seconds, pipeline = timed(Pipeline.from_file, folder / f"{name}.yaml", work.workflow, "tensorrt")
        stack.enter_context(pipeline)
        gpu, (program,) = pipeline._executor.backends.gpu, pipeline._executor._snapshots.current.programs.values()
        stack.enter_context(gpu.device.current())
        print(f"Start: {seconds:.1f} s. Device memory: {program.device_bytes >> 20} MiB a thread.", flush=True)

        def headrace(rows):
            return next(iter(pipeline({work.input: rows}).values()))

        lone = statistics.median(timed(headrace, work.rows[at : at + 1])[0] for at in range(min(200, len(work.rows))))
        print(f"One row alone: {lone * 1e3:.2f} ms.")
        growth = memory_growth(work, headrace, gpu.device.cuda)
        print(f"Device memory over {RANDOM_BATCHES:,} batches of random shapes grew by {growth:,} bytes.", flush=True)
        contenders = {
            "Headrace": lambda: headrace(work.rows),
            "Bare engine on resident data": bare_engine(work, program, stack),
            f"CPU stage alone: {work.host_stage.__doc__.rstrip('.')}": work.host_stage,
            **at_best_size("Plain TensorRT loop", PlainTensorRT(work, gpu, folder / work.peer_model).at, work),
            **at_best_size("PyTorch", lambda size: pytorch(work, size), work),
        }
        expected, rates = headrace(work.rows), {label: [] for label in contenders}
        errors = {}
        for _ in range(ROUNDS):
            for label, run in contenders.items():
                seconds, answers = timed(run)
                rates[label].append(len(work.rows) / seconds)
                if answers is not None:
                    error = np.linalg.norm(answers - expected, axis=1) / np.linalg.norm(expected, axis=1)
                    errors[label] = float(error.max())
        del contenders, run
    ours = statistics.median(rates["Headrace"])
    print("\n| Contender | Rows a second | Range | Headrace is |\n|---|---|---|---|")
    for label, runs in rates.items():
        median = statistics.median(runs)
        print(f"| {label} | {median:,.0f} | {min(runs):,.0f} to {max(runs):,.0f} | {ours / median:.2f} times |")
    print()
    for label, runs in rates.items():
        if target := next((target for start, target in TARGETS.items() if label.startswith(start)), None):
            print(f"- {'Met' if ours >= target * statistics.median(runs) else 'MISSED'}: {target} times {label}")
    print(f"- {'MISSED' if growth > 0 else 'Met'}: flat device memory")
    assert all(error < 0.02 for error in errors.values()), f"answers differ from Headrace's: {errors}"


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
