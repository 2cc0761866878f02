import math
from fractions import Fraction

import av
import numpy as np
import pytest
from synthetic_video import HALL, draw_frame, write_anamorphic_video, write_video

from person_search import InputError
from person_search.media.demuxer import Gap
from person_search.media.display import BT2020_TO_BT709
from person_search.media.video import read_video_frame, sample_video


def create_frames(times):
    """Return frames whose brightness is ten times their index."""
    return [
        (time, np.full((32, 48, 3), 10 * index % 250, np.uint8)) for index, time in enumerate(times)
    ]


def get_index(frame):
    return round(frame.to_rgb().mean() / 10)


def get_times(frames):
    return [frame.time for frame in frames]


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "ts"])
def test_sample_video_uses_timestamps_at_a_variable_frame_rate(tmp_path, suffix):
    times = [0, 0.1, 0.2, 0.6, 0.7, 3.2, 3.3, 3.5]
    path = write_video(tmp_path / f"a.{suffix}", create_frames(times))

    frames = list(sample_video(path, 2))

    assert get_times(frames) == [0, 0.6, 3.2, 3.5]
    assert list(map(get_index, frames)) == [0, 3, 5, 7]
    assert get_times(read_video_frame(path, time) for time in (0, 0.6, 3, 3.6)) == [
        0,
        0.6,
        0.7,
        3.5,
    ]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_sample_video_resumes_after_a_time(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", create_frames(np.arange(90) / 10))
    times = get_times(sample_video(path, 2))
    assert times == [index / 2 for index in range(18)]
    for index in (0, 5, 9, 17):
        assert get_times(sample_video(path, 2, after=times[index])) == times[index + 1 :]
        assert get_index(read_video_frame(path, times[index])) == 5 * index % 25


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", [None, "hflip", "vflip"])
def test_display_matrix_is_applied(tmp_path, degrees, flip):
    pixels = draw_frame(HALL, 2)

    def configure(stream):
        stream.set_display_rotation(degrees, **({flip: True} if flip else {}))

    actual = read_video_frame(write_video(tmp_path / "a.mp4", [(0, pixels)], configure), 0).to_rgb()

    expected = np.rot90(pixels, degrees // 90)
    expected = np.flip(expected, int(flip == "hflip")) if flip else expected
    assert np.abs(actual.astype(int) - expected).mean() < 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_pixel_aspect_ratio_is_applied(tmp_path, suffix):
    pixels = draw_frame(HALL, 2)
    path = write_anamorphic_video(tmp_path / f"a.{suffix}", [(0, pixels), (0.1, pixels)])
    assert np.abs(read_video_frame(path, 0).to_rgb().astype(int) - pixels).mean() < 3


def encode_pq(light):
    power = (light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_hlg(light):
    display = light * 203 / 1000
    scene = display * (display @ [0.2627, 0.6780, 0.0593])[..., None] ** (1 / 1.2 - 1)
    logarithmic = 0.17883277 * np.log((12 * scene - 0.28466892).clip(min=1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize(("transfer", "encode"), [(16, encode_pq), (18, encode_hlg)])
def test_hdr_is_tone_mapped(tmp_path, transfer, encode):
    """SDR colours return to their values, and highlights above white stay distinct."""
    colors = np.array(
        [[180, 40, 30], [30, 150, 60], [40, 60, 170], [128] * 3, [300] * 3, [450] * 3]
    )
    light = (colors / 255) ** 2.4 @ np.linalg.inv(BT2020_TO_BT709).T
    signal = (65535 * encode(light)).astype(np.uint16)[None].repeat(16, 0).repeat(16, 1)
    frame = av.VideoFrame.from_ndarray(signal, format="rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="bt2020", dst_color_range="MPEG")
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=96, height=16, pix_fmt="yuv420p10le")
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = transfer, 9, 9
        container.mux([*stream.encode(frame), *stream.encode()])

    actual = read_video_frame(tmp_path / "a.mkv", 0).to_rgb()[8, 8::16].astype(int)

    assert np.abs(actual[:4] - colors[:4]).max() <= 6
    assert 225 < actual[4, 0] < actual[5, 0] < 255


@pytest.mark.parametrize(("suffix", "options"), [("mp4", {"movflags": "faststart"}), ("mkv", {})])
def test_truncated_video_gives_its_frames_and_a_gap(tmp_path, suffix, options):
    noise = np.random.default_rng(0).integers(256, size=(100, 32, 48, 3), dtype=np.uint8)
    frames = [(index / 10, pixels) for index, pixels in enumerate(noise)]
    path = write_video(tmp_path / f"a.{suffix}", frames, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    *items, gap = sample_video(path, 2)

    assert 8 <= sum(not isinstance(item, Gap) for item in items) <= 11
    assert 4 < gap.start < 5.5
    assert 9.9 <= gap.end < math.inf


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv", "avi"])
def test_longer_audio_and_skipped_frames_are_not_gaps(tmp_path, suffix):
    with av.open(path := tmp_path / f"a.{suffix}", "w") as container:
        video = container.add_stream("libx264", 10, {"bf": "0"}, width=48, height=32)
        audio = container.add_stream("aac", 44100, layout="mono")
        for index, pixels in create_frames([*range(10), *range(25, 35)]):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = index, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        samples = np.random.default_rng(0).uniform(-1, 1, (1, 8 * 44100)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = 44100, 0, Fraction(1, 44100)
        container.mux([*audio.encode(frame), *audio.encode()])

    items = list(sample_video(path, 10))
    assert (len(items), any(isinstance(item, Gap) for item in items)) == (20, False)


@pytest.mark.parametrize(("time", "message"), [(9, "ends before"), (-1, "Expected `time` >= 0")])
def test_read_video_frame_rejects_time_outside_the_video(tmp_path, time, message):
    with pytest.raises(InputError, match=message):
        read_video_frame(write_video(tmp_path / "a.mp4", create_frames([0, 1])), time)
