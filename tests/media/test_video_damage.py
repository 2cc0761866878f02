"""Damaged and concatenated videos, whose frames carry their own numbers."""

from contextlib import suppress
from itertools import product

import av
import numpy as np
import pytest
from numbered_video import FRAME_RATE, read_number, write_numbered_video

from person_search import InputError
from person_search.media import video
from person_search.media.demuxer import Demuxer, Gap
from person_search.media.video import merge_gaps, read_video_frame, sample_video

FRAME_COUNT = 120
FUZZ_COUNT = 8
TRIAL_COUNT = 2  # for each of three arrangements of a format's recordings
B_FRAMES = {"bf": "2", "b_strategy": "0", "sc_threshold": "0"}
FORMATS = {
    "ts": ("mpegts", "libx264", {"bf": "0"}),
    "ts-b-frames": ("mpegts", "libx264", B_FRAMES),
    "mkv": ("matroska", "libx264", B_FRAMES),
    "mp4": ("mp4", "libx264", B_FRAMES),
    "flv": ("flv", "libx264", B_FRAMES),
    "avi": ("avi", "libx264", B_FRAMES),
    "avi-mpeg4": ("avi", "mpeg4", {"bf": "2", "sc_threshold": "1000000000", "qmax": "4"}),
    "avi-mjpeg": ("avi", "mjpeg", {}),
    "vob": ("vob", "mpeg2video", {"bf": "2", "sc_threshold": "1000000000", "qmax": "4"}),
    "h264": ("h264", "libx264", B_FRAMES),
    "ts-hevc": ("mpegts", "libx265", {"x265-params": "log-level=none", "preset": "ultrafast"}),
}
JOINABLE_FORMATS = "ts", "ts-b-frames", "ts-hevc", "vob"


def read_video(path, rate=FRAME_RATE, after=None):
    """Return the frame number at each sampled time, and the gaps."""
    numbers, gaps = {}, []
    for item in sample_video(path, rate, after):
        if isinstance(item, Gap):
            gaps.append(item)
        else:
            numbers[item.time] = read_number(item.to_rgb())
    assert list(numbers) == sorted(numbers)
    return numbers, merge_gaps(gaps)


def encode(path, name, numbers=range(FRAME_COUNT), start_time=0):
    return write_numbered_video(path, *FORMATS[name], numbers, start_time).read_bytes()


def assert_correct_or_in_gap(path, frame_count):
    numbers, gaps = read_video(path)
    actual = {round(time * FRAME_RATE): number for time, number in numbers.items()}
    for number in range(frame_count):
        is_in_gap = any(gap.start <= number / FRAME_RATE <= gap.end for gap in gaps)
        assert actual.get(number) == number or is_in_gap, (number, actual.get(number), gaps)
    return numbers, gaps


@pytest.mark.parametrize("name", FORMATS)
def test_intact_video_has_exact_times_and_no_gap(tmp_path, name):
    encode(path := tmp_path / "video", name)

    numbers, gaps = read_video(path, rate=2)

    assert numbers == {number / FRAME_RATE: number for number in range(0, FRAME_COUNT, 5)}
    assert gaps == []
    for number in (0, 11, 12, 13, 47, 59, FRAME_COUNT - 1):
        assert read_number(read_video_frame(path, number / FRAME_RATE).to_rgb()) == number
    assert list(read_video(path, rate=2, after=4.5)[0].values()) == list(range(50, FRAME_COUNT, 5))


@pytest.mark.parametrize(
    ("name", "start_times"),
    [
        *product(FORMATS, [(0, 0, 0)]),
        *product(JOINABLE_FORMATS, [(3600, 0, 7200), (0, 500, 20), (95442, 700, 0)]),
    ],
)
def test_concatenated_recordings_share_one_timeline(tmp_path, name, start_times):
    path = tmp_path / "video"
    parts = [
        encode(path, name, range(40 * index, 40 * index + 40), start_time)
        for index, start_time in enumerate(start_times)
    ]
    path.write_bytes(b"".join(parts))

    numbers, gaps = read_video(path)

    assert numbers == {number / FRAME_RATE: number for number in range(FRAME_COUNT)}
    assert gaps == []
    for number in (39, 40, 65, 119):
        assert read_number(read_video_frame(path, number / FRAME_RATE).to_rgb()) == number


@pytest.mark.parametrize("name", FORMATS)
def test_random_damage_leaves_each_time_correct_or_inside_a_gap(tmp_path, name):
    path, rng = tmp_path / "video", np.random.default_rng(0)
    for _ in range(3):
        part_count = rng.integers(1, 4) if name in JOINABLE_FORMATS else 1
        start_times = rng.choice([0, 100, 5000], 3) if name in JOINABLE_FORMATS else [0]
        parts = [
            encode(path, name, numbers, int(start_time))
            for numbers, start_time in zip(
                np.split(np.arange(FRAME_COUNT), part_count), start_times, strict=False
            )
        ]
        for _ in range(TRIAL_COUNT):
            damaged = [bytearray(part) for part in parts]
            part = damaged[rng.integers(part_count)]
            start, size = (
                int(len(part) * rng.uniform(*limits)) for limits in ((0.2, 0.6), (0.02, 0.2))
            )
            part[start : start + size] = (
                bytes(size) if rng.random() < 0.5 or name == "h264" else rng.bytes(size)
            )
            path.write_bytes(b"".join(damaged))

            numbers, gaps = assert_correct_or_in_gap(path, FRAME_COUNT)

            assert FRAME_COUNT - 1 in numbers.values()
            if name != "h264":  # it has no timestamps to resume from
                assert 0 < sum(end - start for start, end in gaps) < FRAME_COUNT / FRAME_RATE / 2
            for time in list(numbers)[::17]:
                if not any(start <= time <= end for start, end in gaps):
                    assert read_number(read_video_frame(path, time).to_rgb()) == numbers[time]


def test_stream_is_scanned_once_and_then_entered_at_checkpoints(tmp_path, monkeypatch):
    path, offsets = tmp_path / "video", []
    path.write_bytes(b"".join(encode(path, "ts-b-frames", range(n, n + 60)) for n in (0, 60)))
    monkeypatch.setattr(video, "CHECKPOINT_INTERVAL_SECONDS", 2)
    read_video_frame(path, 11.9)
    monkeypatch.setattr(
        video, "Demuxer", lambda *arguments: offsets.append(arguments[1][0]) or Demuxer(*arguments)
    )

    numbers = [read_number(read_video_frame(path, n / 10).to_rgb()) for n in (30, 65, 110)]

    assert numbers == [30, 65, 110]
    assert 0 < offsets[0] < offsets[1] < offsets[2]


@pytest.mark.parametrize("name", FORMATS)
def test_random_bytes_anywhere_raise_nothing_but_input_error(tmp_path, name):
    path, rng = tmp_path / "video", np.random.default_rng(0)
    original = np.frombuffer(encode(path, name, range(14)), np.uint8)
    readable_count = 0
    for _ in range(FUZZ_COUNT):
        content = original.copy()
        positions = (len(content) * rng.beta(0.3, 0.3, 12)).astype(int) % len(content)
        content[positions] = rng.integers(256, size=12)
        path.write_bytes(content.tobytes())
        with suppress(InputError):
            readable_count += bool(read_video(path, rate=2)[0])
    assert readable_count


@pytest.mark.parametrize("name", ["mp4", "mkv", "flv", "ts-b-frames"])
@pytest.mark.parametrize("pause_index", [13, 14, 15])
def test_pause_among_b_frames_is_not_a_clock_jump(tmp_path, name, pause_index):
    numbers = [*range(pause_index), *range(90, 110)]
    path = write_numbered_video(tmp_path / "video", *FORMATS[name], numbers, timestamps=numbers)
    assert read_video(path) == ({number / FRAME_RATE: number for number in numbers}, [])


def test_corrupt_matroska_timestamp_is_reported(tmp_path):
    content = bytearray(encode(path := tmp_path / "video", "mkv"))
    with av.open(path) as container:
        position = [packet.pos for packet in container.demux()][40]
    content[position + 1] = 0x20  # the high byte of the block's timestamp, in milliseconds
    path.write_bytes(content)

    _, gaps = assert_correct_or_in_gap(path, FRAME_COUNT)

    assert gaps[0].start > 2
