import subprocess
import sys

import pytest

import person_search
from person_search import InputError, PersonSearchDataset, Query, Scene, register_dataset
from person_search.data.datasets import registry

PLUGIN = """
from person_search import Scene, register_dataset

class Marker:
    pass

@register_dataset("tracks", matches_layout=lambda root: (root / "tracks.txt").is_file())
def load_tracks(root):
    for line in (root / "tracks.txt").read_text().splitlines():
        name, identity = line.split()
        yield Scene(name, root / name, [[0, 0, 20, 50]], [int(identity)])
"""


@pytest.fixture(autouse=True)
def _isolate_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED_FORMATS", {})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("tracks_plugin", None)


@pytest.fixture
def plugin_path(tmp_path):
    (tmp_path / "tracks.txt").write_text("\n".join(f"{n}.jpg {n // 2}" for n in range(20)))
    (tmp_path / "tracks_plugin.py").write_text(PLUGIN)
    return tmp_path / "tracks_plugin.py"


def make_scene(name):
    return Scene(name, name, [[0, 0, 20, 50], [5, 5, 5, 5]], [-2, 3])


@pytest.mark.parametrize("name", ["tracks_plugin.py", "tracks_plugin"])
def test_plugin_registers_dataset_format(cli, plugin_path, monkeypatch, name):
    monkeypatch.chdir(plugin_path.parent)
    assert "Found no annotations" in cli("inspect", ".").err

    properties = cli("inspect", ".", "--plugin", name, "--json").json

    assert properties["format"] == "tracks"
    assert (properties["train"]["frames"], properties["test"]["frames"]) == (14, 6)
    assert properties["queries"] == 6


def test_plugin_classes_unpickle_in_spawned_workers(plugin_path):
    code = """
import multiprocessing, sys
from person_search.cli.plugins import import_plugin
import_plugin(sys.argv[1])
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.apply_async(repr, [sys.modules["tracks_plugin"].Marker]).get(60))
"""
    output = subprocess.check_output([sys.executable, "-c", code, plugin_path], text=True)
    assert "tracks_plugin.Marker" in output


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.py", "is not a file"),
        ("missing", "No module named"),
        ("json.py", "another module"),
    ],
)
def test_invalid_plugin_is_reported(cli, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json.py").touch()
    output = cli("inspect", tmp_path, "--plugin", name)
    assert (output.code, len(output.err.splitlines())) == (1, 1)
    assert message in output.err


def test_registered_loader_keeps_its_splits_and_takes_priority(scenes):
    @register_dataset("own", matches_layout=lambda root: True)
    def load(root):
        queries = [Query(0, [0, 0, 20, 50], 1)]
        return PersonSearchDataset(root, "own", [make_scene("a")], [make_scene("b")], queries)

    dataset = person_search.load_dataset(scenes)

    assert [scene.path.name for scene in dataset.train + dataset.test] == ["a", "b"]
    assert (dataset.train[0].identities.tolist(), len(dataset.queries)) == ([-1], 1)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda root: None, "got NoneType"),
        (lambda root: [{"name": "a"}], "Scene"),
        (lambda root: [make_scene("a")] * 2, "2 scenes named 'a'"),
        (lambda root: [Scene("a", root, [[1, 2, 3]], [0])], "'boxes' to have shape"),
        (lambda root: PersonSearchDataset(root, "", [], [], [Query(3, [0] * 4, 1)]), "frame=3"),
    ],
)
def test_invalid_loader_result_is_reported(tmp_path, load, message):
    register_dataset("own", matches_layout=lambda root: True)(load)
    with pytest.raises(InputError, match=message):
        person_search.load_dataset(tmp_path)
