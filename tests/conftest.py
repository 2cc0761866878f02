import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import synthetic_video

import person_search
from person_search.cli.main import main
from person_search.data.datasets.registry import load_dataset
from person_search.media.image import crop_image, read_image, write_image

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def scratch_config():
    return FIXTURES / "scratch.yaml"


@pytest.fixture(scope="session")
def tiny_config():
    return FIXTURES / "tiny.yaml"


@pytest.fixture(scope="session")
def cuhk_mini():
    return FIXTURES / "cuhk-mini"


@pytest.fixture
def cuhk_copy(cuhk_mini, tmp_path):
    return shutil.copytree(cuhk_mini, tmp_path / "cuhk")


@pytest.fixture(scope="session")
def real_data():
    """A function that returns a data set's path in $PERSON_SEARCH_DATA, or skips the test."""

    def find_dataset(name):
        path = Path(os.environ.get("PERSON_SEARCH_DATA", "datasets")) / name
        return path if path.exists() else pytest.skip(f"{path} does not exist")

    return find_dataset


@pytest.fixture(scope="session")
def thorough():
    """Whether to run the slow variants of tests."""
    return bool(os.environ.get("PERSON_SEARCH_THOROUGH"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return person_search.generate_scenes(tmp_path_factory.mktemp("scenes"), frames=48, people=24)


@pytest.fixture(scope="session")
def more_scenes(tmp_path_factory):
    """Enough identities to train on, none of which is in the test split of `scenes`."""
    return person_search.generate_scenes(tmp_path_factory.mktemp("more-scenes"))


@pytest.fixture(scope="session")
def run_directory(scratch_config, more_scenes, tmp_path_factory):
    """A finished run on `more_scenes`."""
    out = tmp_path_factory.mktemp("run")
    person_search.train(scratch_config, more_scenes, out)
    return out


@pytest.fixture(scope="session")
def model(run_directory):
    return person_search.load(run_directory)


class CommandOutput(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        return CommandOutput(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def crops(scenes, tmp_path_factory):
    """The people of `scenes` in Market-1501 layout, with double suffixes and a stray file."""
    root, data = tmp_path_factory.mktemp("crops"), load_dataset(scenes)
    query_keys = {(query.frame, query.identity) for query in data.queries[::3]}
    for split, directory in ((data.train, "bounding_box_train"), (data.test, "bounding_box_test")):
        for frame, scene in enumerate(split):
            pixels = read_image(scene.path)
            for row, (box, identity) in enumerate(zip(scene.boxes, scene.identities, strict=True)):
                is_query = split is data.test and (frame, identity) in query_keys
                name = f"{identity:02}_c{frame % 3}s1_{frame}_{row}.jpg" + ".jpg" * (frame == 1)
                write_image(
                    root / ("query" if is_query else directory) / name, crop_image(pixels, box)
                )
    (root / "query/Thumbs.db").touch()
    return root


@pytest.fixture(scope="session")
def small_crops():
    """Overrides that reduce a crop recipe to a few fast steps."""
    backbone = {"name": "resnet18", "pretrained": None}
    train = {"steps": 3, "batch": 8, "full_batch": 8}
    return {"model": {"crops": [64, 32], "backbone": backbone}, "train": train}


@pytest.fixture(scope="session")
def blocks_model():
    return synthetic_video.create_model()


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    """Two videos and an image of coloured blocks, from `synthetic_video`."""
    return synthetic_video.write_footage(tmp_path_factory.mktemp("footage"))


@pytest.fixture
def index_directory(blocks_model, footage, tmp_path):
    """An index of a copy of `footage`, which is in a sibling directory."""
    shutil.copytree(footage, tmp_path / "footage")
    person_search.index(tmp_path / "footage", tmp_path / "index", blocks_model)
    return tmp_path / "index"
