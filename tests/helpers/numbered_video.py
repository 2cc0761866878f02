"""Videos in which each frame shows its own number as a barcode."""

from fractions import Fraction

import av
import numpy as np

FRAME_RATE = 10
KEYFRAME_INTERVAL = 12
BIT_COUNT = 8
CELL_SIZE = 16


def draw_number(number):
    """Draw the bits above their complements, with noise so that no packet is trivially small."""
    bits = int(number) >> np.arange(BIT_COUNT) & 1
    cells = 50 + 150 * np.array([bits, 1 - bits]).repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1)
    noise = np.random.default_rng(number).integers(-30, 30, cells.shape)
    return np.repeat((cells + noise).astype(np.uint8)[..., None], 3, 2)


def read_number(pixels):
    """Return the number in a frame, or None if its barcode is inconsistent."""
    if pixels.shape[:2] != (2 * CELL_SIZE, BIT_COUNT * CELL_SIZE):
        return None
    bits, complements = pixels.reshape(2, CELL_SIZE, BIT_COUNT, -1).mean((1, 3)) > 125
    return int(bits @ 2 ** np.arange(BIT_COUNT)) if (bits != complements).all() else None


def write_numbered_video(
    path, container_format, codec, options, numbers, start_time=0, timestamps=None
):
    """Encode `numbers`, at consecutive frame times unless `timestamps` gives others."""
    options = {"g": str(KEYFRAME_INTERVAL), **options}
    with av.open(path, "w", format=container_format) as container:
        stream = container.add_stream(codec, FRAME_RATE, options)
        context = stream.codec_context
        context.width, context.height = BIT_COUNT * CELL_SIZE, 2 * CELL_SIZE
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        context.thread_count = 1
        for index, number in zip(timestamps or range(len(numbers)), numbers, strict=True):
            frame = av.VideoFrame.from_ndarray(draw_number(number))
            frame.pts, frame.time_base = start_time * FRAME_RATE + index, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
