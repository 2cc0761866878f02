"""Opening an index, and what it reports about its files."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from index_contents import assert_same_matches, read_index_contents
from synthetic_video import create_model, write_damaged_video, write_video

import person_search
from person_search import Filter, Index, InputError
from person_search.api import loading
from person_search.media.image import read_image, write_image
from person_search.retrieval import indexer, simhash
from person_search.utils.file_io import hash_file


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(simhash, "SHARD_SIZE", 16)


def get_problem_kinds(matches):
    return {Path(problem.source).name: problem.kind for problem in matches.problems}


def test_index_reports_the_same_problems_as_its_footage(blocks_model, index_directory):
    footage = index_directory.with_name("footage")
    write_damaged_video(footage / "damaged.ts")
    (footage / "dangling.jpg").symlink_to("missing.jpg")
    (footage / "notes.txt").write_text("notes")
    for _ in range(2):
        report = person_search.index(footage, index_directory, blocks_model)
        actual, expected = (
            blocks_model.search(footage / "still.png", gallery)
            for gallery in (index_directory, footage)
        )

        assert get_problem_kinds(actual) == {
            "damaged.ts": "damaged",
            "dangling.jpg": "unreadable",
            "notes.txt": "not_media",
        }
        assert actual.to_dict()["problems"] == expected.to_dict()["problems"] == report["problems"]
        assert (report["skipped"], report["sources"]) == (expected.skipped, 5)
        assert "incomplete: 2 files" in actual.verdict
    for where in (Filter(source=["hall.mp4"]), Filter(source=["*.ts"], before=1)):
        assert (
            blocks_model.search(footage / "still.png", index_directory, where=where).skipped == []
        )
    (footage / "dangling.jpg").unlink()
    assert len(person_search.inspect(index_directory)["problems"]) == 1


def test_search_reports_unfinished_and_unread_files(footage, tmp_path, monkeypatch):
    model, add_frame = create_model(threshold=0.99), Index.add_frame

    def add_frame_or_interrupt(index, source_id, frame):
        if frame.time == 3:
            raise KeyboardInterrupt
        add_frame(index, source_id, frame)

    monkeypatch.setattr(Index, "add_frame", add_frame_or_interrupt)
    monkeypatch.setattr(indexer, "COMMIT_INTERVAL_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        person_search.index(footage, tmp_path, model)

    matches = model.search(footage / "yard.mkv", tmp_path, time=0)

    expected = {"hall.mp4": "unfinished", "still.png": "unread", "yard.mkv": "unread"}
    assert get_problem_kinds(matches) == expected
    assert "No match is likely. " not in matches.verdict
    assert "3 files not searched in full (1 unfinished, 2 unread)" in matches.verdict


def test_matches_in_changed_and_missing_files_are_marked(blocks_model, footage, index_directory):
    directory = index_directory.with_name("footage")
    shutil.copy(footage / "yard.mkv", directory / "hall.mp4")
    (directory / "still.png").unlink()

    matches = blocks_model.search(footage / "still.png", index_directory)

    staleness = {Path(row["source"]).name: row.get("stale") for row in matches.to_dict()["matches"]}
    assert staleness == {"hall.mp4": "changed", "still.png": "missing", "yard.mkv": None}
    assert get_problem_kinds(matches) == {"hall.mp4": "changed"}
    assert "no longer agree with the index" in matches.verdict
    assert b",missing\r\n" in matches.report("csv")
    assert b"the source is changed" in matches.report("html")


def test_index_shows_no_file_that_it_was_not_made_from(
    blocks_model, footage, index_directory, tmp_path
):
    write_image(secret := tmp_path / "secret.png", read_image(footage / "still.png")[::-1])
    with Index(index_directory) as index, index.transaction():
        source = index.get_source(tmp_path / "footage/still.png")
        index.update_sources([source._replace(path=secret)])

    matches = blocks_model.search(
        footage / "still.png", index_directory, where=Filter(source=[secret])
    )

    assert [media.footage for media in matches.media] == [None]


def test_index_refuses_another_detector(footage, index_directory):
    contents = read_index_contents(index_directory)
    model = person_search.load("histogram", detector="hog")
    with pytest.raises(InputError, match="another detector"):
        person_search.index(footage, index_directory, model)
    with pytest.raises(InputError, match="another detector"):
        model.search(footage / "still.png", index_directory, box=(1, 1, 9, 30))
    assert read_index_contents(index_directory) == contents


def test_read_only_index_is_searched_and_not_modified(
    blocks_model, footage, index_directory, monkeypatch
):
    expected = blocks_model.search(footage / "still.png", index_directory)
    files = sorted(index_directory.iterdir())
    # Permission bits do not restrict root, so the test also checks that no file appears.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    index_directory.chmod(0o500)
    try:
        with Index(index_directory) as index:
            assert list(blocks_model.search(footage / "still.png", index)) == list(expected)
            assert sorted(index_directory.iterdir()) == files
        with pytest.raises(InputError, match="read-only"):
            person_search.remove(index_directory, footage)
    finally:
        index_directory.chmod(0o700)


def test_code_shards_are_rebuilt(blocks_model, footage, index_directory):
    expected = blocks_model.search(footage / "still.png", index_directory)
    first, second = sorted((index_directory / "matrix").iterdir())
    contents = first.read_bytes(), second.read_bytes()
    first.unlink()
    second.write_bytes(contents[1][:300])

    assert list(blocks_model.search(footage / "still.png", index_directory)) == list(expected)
    person_search.index(index_directory.with_name("footage"), index_directory, blocks_model)
    assert (first.read_bytes(), second.read_bytes()) == contents


def test_newer_format_is_refused(index_directory):
    with closing(sqlite3.connect(index_directory / "index.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="has format version 99"):
        Index(index_directory)


def test_corrupt_database_and_foreign_directory_are_refused(blocks_model, footage, index_directory):
    (index_directory / "index.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="Restore it"):
        Index(index_directory)
    with pytest.raises(InputError, match="exists and is not an index"):
        person_search.index(footage, index_directory.with_name("footage"), blocks_model)


def test_default_model_uses_the_weights_of_a_former_defaults_index(
    run_directory, scenes, tmp_path, monkeypatch
):
    first, second, query = sorted((scenes / "images/test").iterdir())[:3]
    former, default = person_search.load(run_directory), person_search.load(precision="fp32")
    person_search.index(first, tmp_path, former)
    with pytest.raises(InputError, match="another model"):
        default.search(query, tmp_path, person=1)
    fingerprint = hash_file(tmp_path / "model.safetensors")
    monkeypatch.setattr(loading, "FORMER_DEFAULT_FINGERPRINTS", {fingerprint})

    person_search.index(second, tmp_path, default)

    expected = person_search.load(tmp_path, precision="fp32").search(query, tmp_path, person=1)
    assert_same_matches(default.search(query, tmp_path, person=1), expected)
    assert {match.source for match in expected} == {str(first), str(second)}


def test_commands_work_without_the_run_directory_and_the_footage(
    cli, run_directory, scenes, footage, tmp_path
):
    model = shutil.copytree(run_directory, tmp_path / "run")
    (gallery := tmp_path / "gallery").mkdir()
    query, *images = sorted((scenes / "images/test").iterdir())[:4]
    write_video(gallery / "street.mp4", list(enumerate(map(read_image, images))))
    shutil.copy(query, gallery)
    options = "--person", 1, "--also", f"20,20,80,110@1:{footage / 'yard.mkv'}", "--json"
    expected = cli("search", query, gallery, "--model", model, *options).json["matches"]
    index, umask = tmp_path / "index", os.umask(0)
    totals = cli("index", gallery, "--out", index, "--model", model, "--json").json
    os.umask(umask)
    assert (totals["sources"], totals["frames"]) == (2, 4)
    assert not any(path.stat().st_mode & 0o077 for path in (index, *index.rglob("*")))
    shutil.rmtree(model)
    shutil.rmtree(gallery)
    index, page = index.rename(tmp_path / "moved"), tmp_path / "page.html"

    actual = cli("search", query, index, "--html", page, *options).json["matches"]

    assert actual == [
        match | {"similarity": pytest.approx(match["similarity"], abs=1e-3), "stale": "missing"}
        for match in expected
    ]
    assert page.read_text().count("data:image/jpeg") == 2 + len(actual)
    output = cli("search", query, index, "--box", "1,1,9,30", "--model", "histogram")
    assert "another model" in output.err
    assert "--rate 2" in cli("index", query, "--out", index, "--rate", 5).err
    assert cli("remove", index, gallery).code == 0
    assert cli("inspect", index, "--json").json["people"] == 0
