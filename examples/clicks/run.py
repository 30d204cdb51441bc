"""Usage: [CLICKS_TABLE=redis://HOST:PORT] python -m examples.clicks.run

The impressions, the table and the model's weights are all generated. They predict nothing real.
"""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from examples.local import HEADRACE, serving

HERE = Path(__file__).parent
DENSE, SPARSE, WIDTH, KNOWN_VALUES = 13, 26, 16, 4000
GRAPH = f"""<ir_version: 8, opset_import: ["" : 17]>
ranker (float[n, {DENSE}] dense, float[n, {SPARSE}, {WIDTH}] vectors) => (float[n, 1] logit) {{
    flat = Flatten(vectors)
    joined = Concat<axis = 1>(dense, flat)
    product = MatMul(joined, first)
    hidden = Relu(product)
    logit = MatMul(hidden, second)
}}"""


def ids_of(values):
    """The features share one table, so an id is a feature's number followed by its value."""
    return np.arange(SPARSE) << 32 | values


def generate_weights():
    random = np.random.default_rng(0)
    table = random.standard_normal((KNOWN_VALUES, SPARSE, WIDTH), np.float32)
    first, second = (random.standard_normal(shape, np.float32) for shape in ((DENSE + SPARSE * WIDTH, 64), (64, 1)))
    return table, {"first": first / 20, "second": second / 8}


def generate_impressions(count):
    """A few values are common and most are rare. Some are too rare to be in the table."""
    random = np.random.default_rng(1)
    return random.standard_normal((count, DENSE), np.float32), random.zipf(1.3, (count, SPARSE)) % (1 << 32)


def write_files(table, layers, folder, version=1):
    (folder / f"ranker/{version}").mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in layers.items())
    onnx.save(model, folder / f"ranker/{version}/model.onnx")
    ids = ids_of(np.arange(KNOWN_VALUES)[:, None]).ravel()
    np.savez(folder / "features.npz", ids=ids, vectors=table.reshape(-1, WIDTH))


def main(dense, values):
    # Each run publishes the next version of both.
    version = 1 + max((int(one.name) for one in HERE.glob("models/*/[0-9]*")), default=0)
    write_files(*generate_weights(), HERE / "models", version)
    load = ("table", "load", HERE / "service.yaml", "features", HERE / "models/features.npz", f"--version={version}")
    subprocess.run([*HEADRACE, *load], check=True)
    with serving(HERE) as client:
        impressions = ({"dense": row, "sparse": ids} for row, ids in zip(dense, ids_of(values), strict=True))
        results = list(client.map("predict", impressions))
    clicks = np.concatenate([result.outputs["click"] for result in results])
    print(f"{len(clicks):,} generated impressions; click probabilities from {clicks.min():.3f} to {clicks.max():.3f}")
    print(f"made by the model versions {results[-1].models} and the table versions {results[-1].tables}")
    return clicks


if __name__ == "__main__":
    main(*generate_impressions(2000))
