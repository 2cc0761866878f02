"""Indexes of format 1, made here by undoing what format 2 changed."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from index_contents import assert_same_matches, read_index_contents
from synthetic_video import HALL, RED_BOX, draw_frames, write_anamorphic_video, write_video

import person_search
from person_search import Index

DOWNGRADE = """
ALTER TABLE settings DROP COLUMN detector;
ALTER TABLE settings DROP COLUMN min_height;
ALTER TABLE sources DROP COLUMN format_version;
ALTER TABLE sources DROP COLUMN digest;
ALTER TABLE sources DROP COLUMN aliases;
ALTER TABLE sources DROP COLUMN problem;
PRAGMA user_version = 1;
"""


def downgrade(index_directory, statements=""):
    with closing(sqlite3.connect(index_directory / "index.sqlite")) as connection:
        connection.executescript(DOWNGRADE + statements)


def write_mirrored_video(path, frames):
    mirrored = [(time, pixels[:, ::-1].copy()) for time, pixels in frames]
    return write_video(path, mirrored, lambda stream: stream.set_display_rotation(0, hflip=True))


def write_concatenated_video(path, frames):
    later = [(time + 500, pixels) for time, pixels in frames[10:]]
    path.write_bytes(
        b"".join(write_video(path, part).read_bytes() for part in (frames[:10], later))
    )
    return path


def test_search_reads_format_1_without_changing_it(blocks_model, footage, index_directory):
    expected = blocks_model.search(footage / "still.png", index_directory)
    downgrade(index_directory)
    content = (index_directory / "index.sqlite").read_bytes()

    actual = blocks_model.search(footage / "still.png", index_directory)

    assert actual.to_dict() == expected.to_dict()
    assert (index_directory / "index.sqlite").read_bytes() == content


@pytest.mark.parametrize("is_moved", [False, True])
def test_migration_keeps_correct_detections(blocks_model, index_directory, monkeypatch, is_moved):
    footage, moved = index_directory.with_name("footage"), index_directory.with_name("moved")
    expected = read_index_contents(index_directory)
    downgrade(index_directory)
    monkeypatch.delattr(Index, "add_frame")

    if is_moved:
        person_search.index(footage.rename(moved), index_directory, blocks_model)
        moved.rename(footage)
    person_search.index(footage, index_directory, blocks_model)

    assert read_index_contents(index_directory) == expected
    with Index(index_directory) as index:
        assert all(source.digest and not source.is_legacy for source in index.list_sources())


def test_migration_records_the_default_detector_and_its_min_height(index_directory):
    downgrade(index_directory)
    image = index_directory.with_name("footage") / "still.png"

    for _ in range(2):
        model = person_search.load(index_directory, detector="default", precision="fp32")
        person_search.index(image, index_directory, model)

    with Index(index_directory) as index:
        assert index.settings.detector == model.detector_fingerprint
        assert index.settings.min_height == 60


@pytest.mark.parametrize(
    ("name", "write", "old_reading", "shows_frame"),
    [
        ("a.mp4", write_anamorphic_video, "UPDATE people SET x1 = x1 / 2, x2 = x2 / 2;", True),
        ("a.mp4", write_mirrored_video, "UPDATE people SET y1 = 120 - y2, y2 = 120 - y1;", True),
        (
            "a.ts",
            write_concatenated_video,
            "UPDATE frames SET time = time + 500 * (time > 0.9);",
            False,
        ),
    ],
)
def test_misread_video_is_marked_and_then_indexed_again(
    blocks_model, footage, tmp_path, name, write, old_reading, shows_frame
):
    video, index_directory = write(tmp_path / name, draw_frames(HALL, 2)), tmp_path / "index"
    person_search.index(video, index_directory, blocks_model)
    shutil.copytree(index_directory, tmp_path / "current")
    expected = blocks_model.search(footage / "still.png", index_directory, box=RED_BOX)
    downgrade(index_directory, old_reading)

    actual = blocks_model.search(footage / "still.png", index_directory, box=RED_BOX)

    assert [match.box for match in actual] == [match.box for match in expected]
    assert (actual[0].stale, actual.problems[0].kind) == ("outdated", "outdated")
    assert (actual.media[0].footage == video) == shows_frame
    person_search.index(video, index_directory, blocks_model)
    assert read_index_contents(index_directory) == read_index_contents(tmp_path / "current")
    assert_same_matches(blocks_model.search(footage / "still.png", index_directory), expected)
