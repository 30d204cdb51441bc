"""Which files go into the ConfigMap, and which the volume must hold."""

import onnx
import pytest

from headrace.schemas.errors import ServiceError
from tests.deploy.conftest import UNIT, one_node
from tests.support import models


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return write


def test_plugins_bring_what_they_import_from_the_folder_and_no_more(render, write):
    wanted = {"first.py": "import numpy, second", "second.py": "def f():\n from kit import a\nimport first"}
    wanted |= {"kit/__init__.py": "from . import b", "kit/b.py": "", "named.py": ""}
    write(wanted | {"unused.py": "", "numpy/notes.py": "", ".env": ""})
    assert render(plugins=["first.py", "named", "installed.ops"]).paths == {"service.yaml", *wanted}


def test_small_files_need_no_volume(render, write, tmp_path):
    models.scorer(tmp_path / "m.onnx")
    write({"t/tokenizer.json": "{}", "t/tokenizer_config.json": "{}", "t/other.json": "{}"})
    sections = {"models": {"m": {"source": "m.onnx"}}, "workflows": one_node("tokenize", tokenizer="t/tokenizer.json")}
    rendered = render(**sections)
    assert rendered.paths == {"service.yaml", "m.onnx", "t/tokenizer.json", "t/tokenizer_config.json"}
    assert "data" not in rendered.volumes

    rendered = render("--data-claim", "mine", **sections)
    assert rendered.paths == {"service.yaml"}
    assert rendered.volumes["data"]["persistentVolumeClaim"] == {"claimName": "mine", "readOnly": True}
    assert rendered.service["workflows"] == one_node("tokenize", tokenizer="/data/t/tokenizer.json")


def test_a_lone_models_files_and_a_tokenizers_settings_travel_with_them(render, write, tmp_path):
    settings = {
        "m/tokenizer.json": "{}",
        "m/sentence_bert_config.json": "{}",
        "m/config.json": '{"model_type": "bert"}',
    }
    write(settings)
    models.scorer(tmp_path / "m/m.onnx")
    workflows = one_node("tokenize", tokenizer="model://m/tokenizer.json")
    sections = {"models": {"m": {"source": "m/m.onnx"}}, "workflows": workflows}
    assert render(**sections).paths == {"service.yaml", "m/m.onnx", *settings}
    write({"m/config.json": '{"password": "hunter2"}'})
    assert "m/config.json" not in render(**sections).paths


@pytest.mark.parametrize("source", ["large.onnx", "split.onnx", "versions", "absent.onnx"])
def test_other_models_are_read_from_the_volume(render, write, tmp_path, source):
    write({"large.onnx": "x" * 300_000, "versions/1/model.onnx": ""})
    onnx.save(onnx.load(models.scorer(tmp_path / "whole.onnx")), tmp_path / "split.onnx", save_as_external_data=True)
    rendered = render(models={"m": {"source": source}}, tables={"t": {"source": "redis://store"}})
    assert rendered.service["models"]["m"]["source"] == f"/data/{source}"
    assert rendered.service["tables"]["t"]["source"] == "redis://store"
    assert f"PersistentVolumeClaim shop-data, holding these as {tmp_path} does: {source}\n" in rendered.notes
    assert "data" not in {one["name"] for one in rendered.one("Job")["spec"]["template"]["spec"]["volumes"]}


def test_paths_above_the_service_keep_their_layout(manifests, write, tmp_path):
    write({"lib/ops.py": "", "shop/live.yaml": UNIT + "plugins: [../lib/ops.py]\ntables: {t: {source: ../tables/t}}"})
    rendered = manifests(tmp_path / "shop/live.yaml")
    assert rendered.paths == {"shop/service.yaml", "lib/ops.py"}
    assert rendered.pod["containers"][0]["args"][1] == "/service/shop/service.yaml"
    assert rendered.service["tables"]["t"]["source"] == "/data/tables/t"


def test_absolute_paths_are_left_to_the_image_or_the_volume(render):
    rendered = render(models={"m": {"source": "/opt/m.onnx"}})
    assert "the image must hold /opt/m.onnx" in rendered.notes
    assert "data" not in rendered.volumes
    assert "data" in render(worker={"plan_cache": "/data/plans"}).volumes


def test_an_ops_text_is_not_mistaken_for_a_path(render, write):
    write({"fast/a": "", "m": ""})
    for workflows in (one_node("mine", mode="fast", split=".", prompt="long/" * 2000), one_node("infer", model="m")):
        assert render("--data-claim", "mine", workflows=workflows).service["workflows"] == workflows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"service.yaml:\d+: plugin \"p.py\": can't read"),
        ("def", "not valid Python"),
        ("#" * 300_000, r"too much for a ConfigMap. The largest is .*p\.py"),
        ("'''-----BEGIN PRIVATE KEY-----\nMIIE'''", "holds a private key"),
    ],
    ids=["missing", "broken", "large", "key"],
)
def test_a_plugin_that_cannot_be_shipped_is_refused(render, write, content, message):
    write({"p.py": content} if content else {})
    with pytest.raises(ServiceError, match=message):
        render(plugins=["p.py"])


def test_an_included_folder_leaves_its_hidden_files_behind(render, write, tmp_path):
    write({"extra/a.txt": "", "extra/.env": "", "..b": ""})
    assert render("--include", tmp_path / "extra").paths == {"service.yaml", "extra/a.txt"}
    for name, message in (("gone", "there is no"), ("..b", "two dots")):
        with pytest.raises(ServiceError, match=message):
            render("--include", tmp_path / name)
