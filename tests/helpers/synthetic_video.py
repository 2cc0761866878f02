"""Footage whose people are coloured blocks, and a model that detects them without a network."""

from fractions import Fraction

import av
import cv2
import numpy as np

from person_search.api.loading import HISTOGRAM
from person_search.api.model import Model, ModelInfo
from person_search.inference.predictor import Detector, Histogram
from person_search.media.image import write_image

RED = 220, 60, 20
GREEN = 20, 220, 100
BLUE = 20, 100, 220
RED_BOX = 10, 20, 30, 70  # in still.png, and at the start of hall.mp4
# Each tracklet's colour, start and end in seconds, and the top left of its first box.
HALL = [(RED, 0, 3, (10, 20)), (GREEN, 1, 11, (100, 60)), (RED, 8, 10, (40, 5))]
YARD = [(BLUE, 0, 4, (20, 20)), (RED, 2, 4, (90, 40))]


class BlockDetector(Detector):
    fingerprint = "blocks"

    def detect(self, frame, path, min_score):
        stats = cv2.connectedComponentsWithStats((frame.max(2) > 128).astype(np.uint8))[2][1:]
        boxes = stats[stats[:, 4] > 100, :4].astype(np.float32)
        boxes[:, 2:] += boxes[:, :2]
        return boxes, 0.95 - boxes[:, 0] / 400


def create_model(threshold=None, **options):
    info = ModelInfo(HISTOGRAM, None, "fp32", "cpu", threshold)
    return Model(Histogram(), info, BlockDetector(), **options)


def draw_frame(tracklets, time):
    """Draw a stripe on each block whose height varies with `time`, so no two similarities tie."""
    frame = np.zeros((120, 160, 3), np.uint8)
    for color, start, end, (left, top) in tracklets:
        if start <= time < end:
            left += 2 * round(2 * (time - start))
            frame[top : top + 50, left : left + 20] = color
            frame[top + 20 : top + 20 + round(time + top / 10) % 16, left : left + 20] = 230
    return frame


def draw_frames(tracklets, seconds):
    """Return the time and the pixels of each frame, at 10 frames per second."""
    return [(index / 10, draw_frame(tracklets, index / 10)) for index in range(10 * seconds)]


def write_video(path, frames, configure=None, container_format=None, **options):
    """Encode (time, pixels) `frames` as H.264. `configure(stream)` may set its metadata."""
    with av.open(path, "w", format=container_format, options=options) as container:
        stream = container.add_stream("libx264", 10, {"preset": "veryfast", "g": "20", "qp": "5"})
        stream.codec_context.height, stream.codec_context.width = frames[0][1].shape[:2]
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if configure:
            configure(stream)
        for time, pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_anamorphic_video(path, frames):
    """Store `frames` at half their width, with a pixel aspect ratio of 2."""

    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    return write_video(path, [(time, pixels[:, ::2].copy()) for time, pixels in frames], configure)


def write_damaged_video(path):
    """Write HALL as MPEG-TS, and zero the bytes from 40% to 60% of the file."""
    content = bytearray(write_video(path, draw_frames(HALL, 12)).read_bytes())
    size = len(content) // 5
    content[2 * size : 3 * size] = bytes(size)
    path.write_bytes(content)
    return path


def write_footage(directory):
    write_video(directory / "hall.mp4", draw_frames(HALL, 12))
    write_video(directory / "yard.mkv", draw_frames(YARD, 5))
    write_image(directory / "still.png", draw_frame(HALL, 0))
    return directory
