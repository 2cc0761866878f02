import os
import struct
import wave

import av
import numpy as np
import pytest
from numbered_video import draw_number, read_number, write_numbered_video
from PIL import Image

from person_search import InputError
from person_search.media.frame_source import LazyFrame, find_sources, iter_frames, read_frame
from person_search.media.image import encode_jpeg, write_image, write_report_image


def read_gallery(gallery, rate=2):
    """Return each file's frame numbers by time, and each problem, by file name."""
    frames, problems = {}, {}
    for source in find_sources(gallery):
        name = os.path.relpath(source.name, gallery)
        for item in iter_frames(source, rate):
            if isinstance(item, LazyFrame):
                frames.setdefault(name, {})[item.time] = read_number(item.read())
            else:
                problems[name] = item
    return frames, problems


@pytest.fixture
def gallery(tmp_path):
    write_image(tmp_path / "gallery/a.png", draw_number(1))
    return tmp_path / "gallery"


def test_find_sources_recurses_and_lists_each_file_once(gallery):
    write_image(gallery / "sub/b.JPG", draw_number(2))
    sources = find_sources([gallery, gallery / "sub/../a.png", draw_number(3)])
    expected = [str(gallery / "a.png"), str(gallery / "sub/b.JPG"), "<image 2>"]
    assert [source.name for source in sources] == expected


def test_find_sources_follows_directory_links_without_loops(gallery, tmp_path):
    write_image(tmp_path / "other/b.png", draw_number(2))
    write_image(tmp_path / "outside.png", draw_number(3))
    (gallery / "camera").symlink_to("../other")
    (gallery / "self").symlink_to(".")
    (gallery / "parent").symlink_to("..")
    (tmp_path / "other/back").symlink_to(gallery)
    assert read_gallery(gallery) == ({"a.png": {None: 1}, "camera/b.png": {None: 2}}, {})


@pytest.mark.parametrize("path", ["", "missing", "empty"])
def test_find_sources_rejects_path_without_media(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/notes.txt").write_text("no footage")
    with pytest.raises(InputError, match=r"empty string|does not exist|no images or videos"):
        find_sources(path)


@pytest.mark.parametrize("name", ["file", "file.mp4", "file.jfif"])
@pytest.mark.parametrize("image_format", ["JPEG", "HEIF", "AVIF", "GIF", "JPEG2000", "PPM"])
def test_image_is_recognised_by_content(tmp_path, name, image_format):
    Image.fromarray(draw_number(77)).save(tmp_path / name, image_format)
    assert read_gallery(tmp_path) == ({name: {None: 77}}, {})


@pytest.mark.parametrize("name", ["file", "file.jpg", "file.dav"])
@pytest.mark.parametrize(
    ("container_format", "codec"),
    [("h264", "libx264"), ("hevc", "libx265"), ("vob", "mpeg2video"), ("nut", "libx264")],
)
def test_video_is_recognised_by_content(tmp_path, name, container_format, codec):
    write_numbered_video(tmp_path / name, container_format, codec, {}, range(11))
    assert read_gallery(tmp_path) == ({name: {0: 0, 0.5: 5, 1: 10}}, {})


def test_dhav_video_is_read(tmp_path):
    """Wrap H.264 packets as Dahua recorders do: header, extension, payload and trailer."""
    raw_path = write_numbered_video(tmp_path / ".raw", "h264", "libx264", {"bf": "0"}, range(11))
    extension = bytes([0x80, 0, 16, 4, 0x81, 0, 8, 10])  # 128 x 32 pixels; H.264 at 10 fps
    with av.open(raw_path) as container, (tmp_path / "a.dav").open("wb") as file:
        for index, packet in enumerate(filter(len, map(bytes, container.demux()))):
            size = 24 + len(extension) + len(packet) + 8
            date = 24 << 26 | 1 << 22 | 1 << 17 | index // 10
            fields = (
                b"DHAV",
                0xFC if index else 0xFD,
                index,
                size,
                date,
                100 * index,
                len(extension),
            )
            file.write(struct.pack("<4sB3xIIIHBx", *fields) + extension + packet)
            file.write(struct.pack("<4sI", b"dhav", size))
    raw_path.unlink()
    assert read_gallery(tmp_path) == ({"a.dav": {0: 0, 0.5: 5, 1: 10}}, {})


def test_concatenated_jpegs_are_read_as_video(tmp_path):
    (tmp_path / "a").write_bytes(b"".join(encode_jpeg(draw_number(number)) for number in range(26)))
    assert read_gallery(tmp_path, rate=1) == ({"a": {0: 0, 1: 25}}, {})


@pytest.mark.parametrize(
    ("image_format", "options", "times"),
    [
        ("TIFF", {}, [0, 1, 2]),
        ("HEIF", {}, [0, 1, 2]),
        *((name, {"duration": 100}, [0, 0.1, 0.2]) for name in ("GIF", "PNG", "WEBP", "AVIF")),
    ],
)
def test_every_page_of_an_image_is_read(tmp_path, image_format, options, times):
    first, *rest = (Image.fromarray(draw_number(number)) for number in (5, 6, 7))
    first.save(tmp_path / "pages", image_format, save_all=True, append_images=rest, **options)

    assert read_gallery(tmp_path) == ({"pages": dict(zip(times, (5, 6, 7), strict=True))}, {})
    assert [read_number(read_frame(tmp_path / "pages", time)) for time in (None, times[2])] == [
        5,
        7,
    ]


def test_files_that_are_not_media_are_named_and_not_called_damaged(gallery):
    (gallery / "notes.txt").write_text("gate 3\n" * 200)
    (gallery / "empty").touch()
    (gallery / ".hidden").mkdir()
    os.mkfifo(gallery / "pipe.jpg")
    write_image(gallery / "._a.png", draw_number(2))
    with wave.open(str(gallery / "sound.avi"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))

    frames, problems = read_gallery(gallery)

    assert list(frames) == ["a.png"]
    assert set(problems) == {"notes.txt", "empty", ".hidden", "pipe.jpg", "._a.png", "sound.avi"}
    assert {problem.kind for problem in problems.values()} == {"not_media"}
    assert not any("damaged" in problem.message for problem in problems.values())


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".bmp"])
def test_report_image_is_read_only_if_given_explicitly(gallery, suffix):
    write_report_image(path := gallery / f"report{suffix}", draw_number(2))
    assert read_gallery(gallery)[1][path.name].kind == "not_media"
    assert read_gallery(path) == ({".": {None: 2}}, {})


def test_unreadable_files_are_named_and_do_not_end_the_walk(gallery, tmp_path):
    (gallery / "dangling.jpg").symlink_to("missing.jpg")
    (gallery / "cycle.jpg").symlink_to("cycle.jpg")
    avi = write_numbered_video(tmp_path / "a", "avi", "mpeg4", {}, range(5)).read_bytes()
    (gallery / "codec.avi").write_bytes(avi.replace(b"FMP4", b"ZZZZ"))
    mp4 = write_numbered_video(tmp_path / "a", "mp4", "libx264", {}, range(5)).read_bytes()
    (gallery / "interrupted").write_bytes(mp4[:2000])
    (gallery / "random.mp4").write_bytes(np.random.default_rng(0).bytes(5000))

    frames, problems = read_gallery(gallery)

    assert list(frames) == ["a.png"]
    assert set(problems) == {"dangling.jpg", "cycle.jpg", "codec.avi", "interrupted", "random.mp4"}
    assert {problem.kind for problem in problems.values()} == {"unreadable"}
    assert "codec is not supported" in problems["codec.avi"].message


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8", "list"])
def test_playlist_opens_no_other_file(gallery, monkeypatch, playlist, name):
    monkeypatch.chdir(gallery)
    path = write_numbered_video(gallery / "other.ts", "mpegts", "libx264", {}, range(5))
    (gallery / name).write_text(playlist.format(path=path))

    frames, problems = read_gallery(gallery)

    assert (list(frames), list(problems)) == (["a.png", "other.ts"], [name])


def test_second_video_stream_is_reported(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("ffv1", 10, width=128, height=32) for _ in range(2)]
        for number, stream in enumerate(streams):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_number(number))))

    frames, problems = read_gallery(tmp_path)

    assert frames == {"a.mkv": {0: 0}}
    assert "has 2 video streams" in problems["a.mkv"].message
