"""Adding files to an index, resuming, and removing files."""

import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import synthetic_video
from index_contents import assert_same_matches, read_index_contents
from synthetic_video import HALL, create_model, draw_frames, write_damaged_video, write_video

import person_search
from person_search import Index, InputError
from person_search.retrieval import indexer, simhash


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(simhash, "SHARD_SIZE", 16)


@pytest.fixture
def opened_names(index_directory, monkeypatch):
    """The names of the files that are read after `index_directory` was made."""
    names, iter_frames = [], indexer.iter_frames

    def record(file, *arguments):
        names.append(Path(file.name).name)
        return iter_frames(file, *arguments)

    monkeypatch.setattr(indexer, "iter_frames", record)
    return names


@pytest.fixture(scope="module")
def long_footage(tmp_path_factory, footage):
    """A directory with a long and a damaged video, and the path of its uninterrupted index."""
    directory = shutil.copytree(footage, tmp_path_factory.mktemp("long") / "footage")
    frames = draw_frames(HALL, 12)[::5]
    write_video(
        directory / "long.mp4", [(index / 2, frames[index % 24][1]) for index in range(700)]
    )
    write_damaged_video(directory / "damaged.ts")
    person_search.index(directory, directory.with_name("index"), create_model())
    return directory, directory.with_name("index")


def assert_equals_new_index(index_directory, footage):
    person_search.index(footage, index_directory.with_name("new"), create_model())
    assert read_index_contents(index_directory) == read_index_contents(
        index_directory.with_name("new")
    )


def test_rerun_reads_only_new_and_changed_files(blocks_model, index_directory, opened_names):
    footage = index_directory.with_name("footage")
    write_video(footage / "yard.mkv", draw_frames(HALL, 2))
    shutil.copy(footage / "still.png", footage / "new.png")
    (footage / "bad.mp4").write_text("no video")

    totals = person_search.index(footage, index_directory, blocks_model)

    assert opened_names == ["bad.mp4", "new.png", "yard.mkv"]
    assert (totals["frames"], totals["skipped"]) == (24 + 4 + 2, [str(footage / "bad.mp4")])
    assert_equals_new_index(index_directory, footage)
    assert "bad.mp4" in person_search.inspect(index_directory)["problems"][0]


@pytest.mark.parametrize("change", ["move", "copy and delete", "swap", "touch"])
def test_moved_footage_is_recognised_by_content(
    blocks_model, index_directory, opened_names, change
):
    footage = index_directory.with_name("footage")
    if change == "move":
        (footage / "hall.mp4").rename(footage / "renamed")
        footage = footage.rename(footage.with_name("moved"))
    elif change == "copy and delete":
        shutil.copytree(footage, footage.with_name("copy"), copy_function=shutil.copy)
        shutil.rmtree(footage)
        footage = footage.with_name("copy")
    elif change == "swap":
        for old, new in ("hall.mp4", "spare"), ("yard.mkv", "hall.mp4"), ("spare", "yard.mkv"):
            (footage / old).rename(footage / new)
    else:
        (footage / "hall.mp4").touch()

    totals = person_search.index(footage, index_directory, blocks_model)

    assert (opened_names, totals["sources"]) == ([], 3)
    assert person_search.inspect(index_directory)["problems"] == []
    assert_equals_new_index(index_directory, footage)


def test_index_inside_its_footage_is_not_read(blocks_model, footage, tmp_path):
    shutil.copy(footage / "still.png", tmp_path)
    for _ in range(2):
        totals = person_search.index(tmp_path, tmp_path / "index", blocks_model)
    assert (totals["sources"], totals["skipped"]) == (1, [str(tmp_path / "index")])


def test_indexing_resumes_after_kill_without_missing_or_duplicate_rows(long_footage, tmp_path):
    footage, expected = long_footage
    script = Path(synthetic_video.__file__).with_name("kill_indexing.py")
    command = [sys.executable, script, footage, tmp_path / "index", "50"]

    kill_point_count = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    assert kill_point_count > 10
    assert read_index_contents(tmp_path / "index") == read_index_contents(expected)
    assert person_search.inspect(tmp_path / "index") == person_search.inspect(expected)


@pytest.mark.parametrize("max_file_size", [1000, 1_500_000])
def test_indexing_resumes_after_full_disk(
    long_footage, blocks_model, tmp_path, monkeypatch, max_file_size
):
    footage, expected = long_footage
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(indexer, "COMMIT_INTERVAL_SECONDS", 0.01)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
    try:
        with pytest.raises((InputError, OSError), match=r"free space|too large"):
            person_search.index(footage, tmp_path, blocks_model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

    person_search.index(footage, tmp_path, blocks_model)

    assert read_index_contents(tmp_path) == read_index_contents(expected)


def test_writer_permits_searches_and_excludes_other_writers(
    blocks_model, footage, tmp_path, monkeypatch
):
    match_counts, add_frame = [], Index.add_frame

    def add_frame_and_search(index, source_id, frame):
        add_frame(index, source_id, frame)
        match_counts.append(len(blocks_model.search(footage / "still.png", tmp_path)))
        with pytest.raises(InputError, match="Another process is writing"):
            person_search.remove(tmp_path, footage)

    monkeypatch.setattr(Index, "add_frame", add_frame_and_search)
    monkeypatch.setattr(indexer, "COMMIT_INTERVAL_SECONDS", -1)
    person_search.index(footage, tmp_path, blocks_model)

    assert (match_counts[0], match_counts[-1]) == (0, 6)


def test_remove_leaves_no_byte_of_a_source(blocks_model, index_directory):
    footage = index_directory.with_name("footage")

    def read_index_files():
        # In another process, because closing a file here would release SQLite's locks on it.
        paths = [path for path in index_directory.rglob("*") if path.is_file()]
        return subprocess.run(["cat", *paths], capture_output=True, check=True).stdout

    with Index(index_directory) as reader:  # an open connection keeps the write-ahead log
        query = (
            "SELECT code, vector, jpeg FROM people JOIN embeddings USING (id) "
            "JOIN thumbnails USING (id) WHERE source {} ?"
        )
        source = reader.get_source(footage / "yard.mkv")
        removed, kept = (reader.execute(query.format(sign), source.id) for sign in ("=", "!="))
        kept_bytes = b"".join(blob for row in kept for blob in row)
        words = [code[start : start + 8] for code, _, _ in removed for start in range(0, 128, 8)]
        blobs = [
            *words,
            *(blob for row in removed for blob in row),
            b"yard",
            source.digest.encode(),
        ]
        traces = [blob for blob in blobs if blob not in kept_bytes]
        before = read_index_files()
        assert len(traces) > 50
        assert all(trace in before for trace in traces if len(trace) == 8)

        assert person_search.remove(index_directory, source.path) == [source.path]

        after = read_index_files()
        assert not any(trace in after for trace in traces)
        rest = [footage / "hall.mp4", footage / "still.png"]
        actual, expected = (
            blocks_model.search(rest[0], gallery, time=5) for gallery in (reader, rest)
        )
        assert_same_matches(actual[:2], expected[:2])
        assert len(actual) == len(expected)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_remove_erases_files_indexed_through_links(blocks_model, footage, tmp_path, is_deleted):
    store, case = shutil.copytree(footage, tmp_path / "store"), tmp_path / "case"
    (store / "camera").mkdir()
    (store / "yard.mkv").rename(store / "camera/yard.mkv")
    case.mkdir()
    (case / "link.png").symlink_to("../store/still.png")
    (case / "camera").symlink_to("../store/camera")
    person_search.index([case, store / "hall.mp4"], tmp_path / "index", blocks_model)
    if is_deleted:
        shutil.rmtree(case)

    erased = person_search.remove(tmp_path / "index", case)

    assert erased == [store / "camera/yard.mkv", store / "still.png"]
    assert person_search.inspect(tmp_path / "index")["files"] == [str(store / "hall.mp4")]


@pytest.mark.parametrize(
    ("path", "message"), [("other.mp4", "holds nothing"), ("", "empty string")]
)
def test_remove_with_an_invalid_path_erases_nothing(
    cli, index_directory, monkeypatch, path, message
):
    monkeypatch.chdir(index_directory.parent)
    contents = read_index_contents(index_directory)
    assert message in cli("remove", index_directory, "footage", path).err
    assert read_index_contents(index_directory) == contents


def test_remove_deletes_the_frame_that_an_earlier_release_cached(
    index_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "person_search").mkdir()
    (tmp_path / "person_search/people.jpg").touch()
    person_search.remove(index_directory, tmp_path / "footage")
    assert list((tmp_path / "person_search").iterdir()) == []
