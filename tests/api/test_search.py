"""`Model.search` and its reports, on footage of coloured blocks."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from synthetic_video import HALL, RED_BOX, YARD, create_model, draw_frame, write_damaged_video

import person_search
from person_search import Example, Filter, InputError

REPORT_SUFFIXES = ".html", ".json", ".csv", ".png", ".jpg"


def get_spans(matches):
    return sorted((Path(match.source).name, match.start, match.end) for match in matches)


def test_filter_selects_sources_and_times(blocks_model, footage):
    def search(**where):
        return get_spans(blocks_model.search(footage / "still.png", footage, where=Filter(**where)))

    assert search(source=["*.mkv"]) == [("yard.mkv", 0, 3.5), ("yard.mkv", 2, 3.5)]
    assert search(source=[str(footage / "still.png")]) == [("still.png", None, None)]
    assert search(after=8.7, before=10) == [("hall.mp4", 9, 9.5), ("hall.mp4", 9, 10)]
    with pytest.raises(InputError, match="No file of the gallery matches"):
        search(source=["*.avi"])


@pytest.mark.parametrize(
    "pattern", ["*/yard/*", "yard/*.png", "./site/y*/a.png", "{root}/*/yard/*"]
)
@pytest.mark.parametrize("gallery", ["site", "index"])
def test_source_pattern_matches_directories(
    blocks_model, footage, tmp_path, monkeypatch, pattern, gallery
):
    monkeypatch.chdir(tmp_path)
    for directory in ("site/backyard", "store"):
        Path(directory).mkdir(parents=True)
        shutil.copy(footage / "still.png", f"{directory}/a.png")
    Path("site/yard").symlink_to("../store")
    person_search.index("site", "index", blocks_model)
    where = Filter(source=[pattern.format(root=tmp_path)])

    [match] = blocks_model.search(footage / "still.png", gallery, where=where)

    assert Path(match.source).samefile("store/a.png")


def test_query_views_are_averaged(blocks_model, footage):
    blue = Example(footage / "yard.mkv", (20, 20, 40, 70), 0)
    [match] = blocks_model.search(footage / "still.png", footage / "still.png", also=[blue])
    [red] = blocks_model.embed(footage / "still.png", [RED_BOX])
    [cosine] = blocks_model.embed(blue.picture, [blue.box], time=0) @ red
    assert match.similarity == pytest.approx(((1 + cosine) / 2) ** 0.5, abs=1e-5)


def test_video_query_needs_a_time(blocks_model, footage):
    hall = footage / "hall.mp4"
    [best] = blocks_model.search(hall, hall, time=5, top=1)
    assert (best.start, best.end, best.similarity) == (1, 10.5, pytest.approx(1))
    with pytest.raises(InputError, match="`time`"):
        blocks_model.search(hall, hall)


def test_pages_are_separate_matches(blocks_model, footage, tmp_path):
    first, *rest = (Image.fromarray(draw_frame(people, 0)) for people in (YARD, HALL, HALL))
    first.save(tmp_path / "pages.tif", save_all=True, append_images=rest)
    matches = blocks_model.search(footage / "still.png", tmp_path)
    assert [match.time for match in matches] == [1, 2, 0]


def test_ambiguous_query_leaves_no_frame_in_the_cache(blocks_model, footage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(InputError, match=r"1 at 18,20,38,70; 2 at 104,60,124,110"):
        blocks_model.search(footage / "hall.mp4", footage, time=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "options",
    [{"top": "3"}, {"box": "1,2,3,4"}, {"box": [[1], 2]}, {"where": "*.mkv"}, {"time": "1"}],
)
def test_search_rejects_wrong_argument_type(blocks_model, footage, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}`"):
        blocks_model.search(footage / "still.png", footage, **options)


def test_unread_footage_is_in_the_log_the_json_the_page_and_the_verdict(footage, tmp_path, caplog):
    (tmp_path / "interrupted.mp4").write_bytes((footage / "hall.mp4").read_bytes()[:2000])
    write_damaged_video(tmp_path / "damaged.ts")
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("notes")

    matches = create_model(threshold=0.99).search(footage / "yard.mkv", tmp_path, time=0)

    report = matches.to_dict()
    assert [Path(name).name for name in report["skipped"]] == [
        *("a.txt", "b.txt", "damaged.ts", "interrupted.mp4")
    ]
    [(start, end)] = report["problems"][2]["gaps"]
    assert 3 < start < 5 < 7 < end < 9
    assert matches.verdict == (
        "No match is likely in the footage that was read. The search is incomplete: 2 files not "
        "searched in full (1 damaged, 1 unreadable)."
    )
    assert len(caplog.messages) == 3
    assert "Skipped 2 files" in caplog.text
    for text in (caplog.text, matches.report("html").decode()):
        assert "interrupted.mp4" in text
        assert f"from 0:00:0{start:.1f} to 0:00:0{end:.1f}" in text


def test_reports_escape_file_names(blocks_model, footage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = '=SUM(1,2)"<img src=x>é.mkv'
    shutil.copy(footage / "yard.mkv", name)
    shutil.copy(footage / "still.png", tmp_path)
    matches = blocks_model.search("still.png", [name, "still.png"])

    page, table, document = (matches.report(kind) for kind in ("html", "csv", "json"))

    assert b"<img src=x>" not in page
    assert b"0:00:02.0 to 0:00:03.5" in page
    rows = list(csv.DictReader(table.decode("utf-8-sig").splitlines()))
    assert [row["source"] for row in rows] == ["still.png", f"'{name}", f"'{name}"]
    image_match, video_match, _ = json.loads(document)["matches"]
    assert list(image_match) == ["source", "time", "box", "similarity", "score", "likely"]
    assert (video_match["source"], video_match["start"], video_match["end"]) == (name, 2, 3.5)


@pytest.mark.parametrize("suffix", REPORT_SUFFIXES)
def test_save_replaces_only_an_earlier_report(blocks_model, footage, tmp_path, suffix):
    shutil.copy(footage / "still.png", tmp_path)
    matches = blocks_model.search(footage / "still.png", tmp_path)
    path = tmp_path / f"report{suffix}"
    path.write_text("rank,source\nmy notes")
    with pytest.raises(InputError, match="Refusing to overwrite"):
        matches.save(path)
    assert path.read_text() == "rank,source\nmy notes"
    path.unlink()
    matches.save(path)
    first_report = path.read_bytes()

    repeated = blocks_model.search(footage / "still.png", tmp_path)
    assert (list(repeated), repeated.skipped) == (list(matches), [str(path)])
    blocks_model.search(footage / "still.png", footage).save(path)

    assert path.read_bytes() != first_report
    assert sorted(tmp_path.iterdir()) == [path, tmp_path / "still.png"]


def test_save_distinguishes_json_reports_from_similar_files(blocks_model, footage, tmp_path):
    matches = blocks_model.search(footage / "still.png", footage)
    path = tmp_path / "report.json"
    content = json.dumps({"passed": ["a.jpg"], "skipped": ["b.jpg"]}, indent=2)
    path.write_text(content)
    with pytest.raises(InputError, match="Refusing to overwrite"):
        matches.save(path)
    assert path.read_text() == content

    path.unlink()
    replace(matches, matches=[], media=[]).save(path)
    matches.save(path)
    assert len(json.loads(path.read_text())["matches"]) == len(matches) > 0


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_save_never_replaces_an_input(blocks_model, footage, tmp_path, link):
    """The query is itself a report here, which could otherwise be replaced."""
    output = query = tmp_path / "query.png"
    blocks_model.search(footage / "still.png", footage).save(query)
    content = query.read_bytes()
    if link:
        link(output := tmp_path / "link.png", query)

    with pytest.raises(InputError, match="it is the input"):
        blocks_model.search(query, footage, box=RED_BOX).save(output)

    assert query.read_bytes() == content


def test_search_command_refuses_a_foreign_file_before_searching(cli, tmp_path):
    (notes := tmp_path / "notes.csv").write_text("my notes")
    output = cli("search", "missing.jpg", tmp_path, "--csv", notes)
    assert (output.code, notes.read_text()) == (1, "my notes")
    assert "Refusing to overwrite" in output.err
