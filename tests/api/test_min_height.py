import numpy as np
import pytest

import person_search
from person_search import InputError
from person_search.media.image import read_image, write_image
from person_search.structures import box_iou


@pytest.fixture(scope="module")
def large_frame(scenes, tmp_path_factory):
    """A path to 4 x 3 synthetic scenes side by side, and their boxes."""
    tiles = person_search.load_dataset(scenes).test[:12]
    pixels = np.reshape([read_image(scene.path) for scene in tiles], (4, 3, 384, 512, 3))
    path = tmp_path_factory.mktemp("large") / "large.png"
    write_image(path, np.vstack([np.hstack(row) for row in pixels]))
    offsets = [[512 * (index % 3), 384 * (index // 3)] * 2 for index in range(12)]
    boxes = [scene.boxes + offset for scene, offset in zip(tiles, offsets, strict=True)]
    return path, np.concatenate(boxes)


def test_min_height_finds_small_people_in_large_frame(large_frame):
    path, gt_boxes = large_frame
    recalls = [
        np.mean(box_iou(gt_boxes[:, None], people.boxes).max(1, initial=0) > 0.5)
        for min_height in (60, 500)
        for people in person_search.load(min_height=min_height).find([path])
    ]
    assert recalls[0] > 0.9
    assert recalls[1] < recalls[0] - 0.2


def test_index_keeps_min_height(cli, large_frame, tmp_path):
    path, out = large_frame[0], tmp_path / "index"
    assert cli("index", path, "--out", out, "--min-height", 300).code == 0
    assert person_search.load(out).min_height == 300
    assert cli("index", path, "--out", out).code == 0
    assert "--min-height 300" in cli("index", path, "--out", out, "--min-height", 60).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_height": 4}, "`min_height` >= 16"),
        ({"min_height": "60"}, "`min_height`"),
        ({"model": "histogram", "detector": "hog", "min_height": 60}, "needs a joint model"),
    ],
)
def test_load_refuses_bad_min_height(options, message):
    with pytest.raises(InputError, match=message):
        person_search.load(**options)
