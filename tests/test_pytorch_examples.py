"""The examples of docs/pytorch.md run as written, except that no weights are downloaded."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import person_search
from person_search.config.schema import EMBEDDER_CONFIGS
from person_search.models.backbones import BACKBONES, Backbone
from person_search.models.embedders import EMBEDDERS

PAGE = (Path(__file__).parents[1] / "docs/pytorch.md").read_text()
*EXAMPLES, PLUGIN = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
[COMMANDS] = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
REGISTRIES = BACKBONES, EMBEDDERS, EMBEDDER_CONFIGS


@pytest.fixture(autouse=True)
def _isolate_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(Backbone, "load_pretrained", lambda _: None)
    yield
    unregister_plugin()


def unregister_plugin():
    sys.modules.pop("my_plugin", None)
    for registry in REGISTRIES:
        for name in ("gem", "dilated_resnet50"):
            registry.pop(name, None)


def test_python_examples_run():
    namespace = {}
    inference, training, convnext, vit = EXAMPLES

    exec(inference, namespace)
    assert namespace["similarities"].shape == namespace["outputs"][1]["scores"].shape
    exec(training, namespace)
    assert 0 <= namespace["metrics"].map <= 1
    assert namespace["network"].criterion[0].lookup_table.any()
    for example, loss_count in ((convnext, 7), (vit, 3)):
        exec(example, namespace)
        assert [loss.isfinite() for loss in namespace["losses"].values()] == [True] * loss_count
    assert namespace["embeddings"].shape == (4, 384)


def test_plugin_trains_evaluates_and_indexes_from_command_line(cli):
    Path("my_plugin.py").write_text(PLUGIN)
    person_search.generate_scenes("scenes", frames=9, people=9)

    for command in COMMANDS.splitlines():
        unregister_plugin()
        output = cli(*shlex.split(command)[1:])
        assert output.code == 0, output.err

    for run in ("gem", "gem-crops"):
        assert "loss_ring" in Path("runs", run, "curves.csv").read_text()
    network = person_search.create_model("runs/gem")
    assert json.loads(network.config.model_dump_json())["embedder"]["ring_weight"] == 0.01
    overrides = {"model.backbone.name": "dilated_resnet50"}
    backbone = person_search.create_model("fast", overrides=overrides).backbone
    assert backbone.get_res5_shape((8, 2)) == (2048, 8, 2)

    unregister_plugin()
    error = cli("evaluate", "--data", "scenes", "--model", "runs/gem").err
    assert re.search(r"'gem' is not registered.*--plugin", error, re.DOTALL)
