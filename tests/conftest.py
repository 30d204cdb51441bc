import os
import uuid
from contextlib import ExitStack, closing

import pytest
import yaml
from hypothesis import settings

from tests.support import models
from tests.support.english import english

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


_LONGEST_FILES = [
    f"test_{name}" for name in ("examples", "brokers", "killers", "outages", "chaos", "security", "install")
]


def pytest_collection_modifyitems(items):
    """Long files go first, so that the processes finish together."""
    items.sort(key=lambda item: item.path.stem not in _LONGEST_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only a test that needs a GPU may be skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def own_plan_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def write_service(tmp_path):
    """Writes service.yaml from YAML text and further sections, with `ops` as its plugin."""

    def write(text, ops=None, **sections):
        content = {"name": f"s{uuid.uuid4().hex[:10]}"} | yaml.safe_load(text) | sections
        if ops:
            header = "import os, time\nimport numpy as np\nfrom headrace.pipeline import *\n"
            (tmp_path / "ops.py").write_text(header + ops)
            content["plugins"] = ["ops.py"]
        path = tmp_path / "service.yaml"
        path.write_text(yaml.dump(content, sort_keys=False))
        return path

    return write


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """A folder with a small encoder.onnx and its tokenizer.json."""
    folder = tmp_path_factory.mktemp("tiny-bert")
    models.encoder(folder / "encoder.onnx", models.train_tokenizer(folder / "tokenizer.json", english(500), 500))
    return folder


@pytest.fixture(scope="session")
def kafka():
    from tests.support.kafka import apache_kafka

    with apache_kafka(quick_start=True) as broker:
        yield broker


@pytest.fixture
def wire(request):
    """An independent client: of Apache Kafka, or of the embedded broker where a test asks for that."""
    from tests.support.processes import Background
    from tests.support.wire import Wire

    with ExitStack() as stack:
        if getattr(request, "param", "apache") == "embedded":
            address = stack.enter_context(Background("broker")).process.stdout.readline().strip()
        else:
            address = request.getfixturevalue("kafka").address
        yield stack.enter_context(closing(Wire(address)))
