"""Conversion of decoded video frames to the RGB pixels that a player displays."""

import struct
from functools import cache
from typing import NamedTuple, Self

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

from person_search.structures import FloatArray, ImageArray

IDENTITY = 1.0, 0.0, 0.0, 1.0
HDR_TRANSFERS = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
HLG_PEAK_NITS = 1000
HLG_SYSTEM_GAMMA = 1.2
SDR_GAMMA = 2.4  # ITU-R BT.1886
TONE_CURVE_KNEE = 0.5  # relative to reference white; darker pixels are unchanged
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(  # ITU-R BT.2407
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


class DisplayGeometry(NamedTuple):
    """The mapping from a frame's stored pixels to its displayed pixels.

    Attributes:
        width: The stored width.
        height: The stored height.
        pixel_aspect_ratio: The factor by which the width is stretched, before `matrix` applies.
        matrix: (a, b, c, d), which maps (x, y) to (a x + c y, b x + d y) about the centre.
    """

    width: int
    height: int
    pixel_aspect_ratio: float
    matrix: tuple[float, ...]

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect_ratio: float) -> Self:
        matrix: tuple[float, ...] = IDENTITY
        if side_data := frame.side_data.get("DISPLAYMATRIX"):
            a, b, _, c, d, *_ = struct.unpack("9i", bytes(side_data))
            if a * d != b * c:
                # The demuxer has already folded the matrix's scale into the pixel aspect ratio.
                rows = np.array([[a, b], [c, d]], float)
                matrix = tuple((rows / np.hypot(*rows.T)[:, None]).round(3).ravel().tolist())
        return cls(frame.width, frame.height, pixel_aspect_ratio, matrix)

    @property
    def stretched_width(self) -> int:
        return max(1, round(self.width * self.pixel_aspect_ratio))

    def get_affine(self) -> tuple[FloatArray, tuple[int, int]]:
        """Return the transform (2, 3) of stored coordinates, and the displayed (width, height)."""
        linear = np.reshape(self.matrix, (2, 2)).T * (self.stretched_width / self.width, 1)
        stored_size = np.array([self.width, self.height])
        size = (np.abs(linear) @ stored_size).round()
        affine = np.column_stack([linear, (size - linear @ stored_size) / 2])
        return affine, (int(size[0]), int(size[1]))


def convert_to_display(frame: av.VideoFrame, geometry: DisplayGeometry) -> ImageArray:
    """Return `frame` as 8-bit SDR RGB (H, W, 3), stretched, rotated and flipped by `geometry`."""
    width = geometry.stretched_width
    if is_hdr(frame):
        pixels = _tone_map(frame.to_ndarray(format="rgb48le", width=width), frame)
    else:
        pixels = np.asarray(frame.to_ndarray(format="rgb24", width=width), np.uint8)
    if geometry.matrix != IDENTITY:
        affine, size = geometry._replace(width=width, pixel_aspect_ratio=1).get_affine()
        affine[:, 2] += (affine[:, :2].sum(1) - 1) / 2  # OpenCV's coordinates are pixel centres
        pixels = np.asarray(cv2.warpAffine(pixels, affine, size), np.uint8)
    return np.ascontiguousarray(pixels)


def is_hdr(frame: av.VideoFrame) -> bool:
    """Return whether the frame's transfer function is PQ or HLG."""
    return frame.color_trc in HDR_TRANSFERS


def _tone_map(signal: np.ndarray, frame: av.VideoFrame) -> ImageArray:
    """Map a 16-bit HDR signal (H, W, 3) to SDR.

    libswscale can convert too, but clips highlights and builds a 3D table for seconds per frame.
    """
    light = _get_linearization_table(frame.color_trc).take(signal)
    if frame.color_trc == ColorTrc.ARIB_STD_B67:  # HLG's opto-optical transfer function
        gain = (light @ BT2020_LUMA) ** (HLG_SYSTEM_GAMMA - 1)
        light *= (gain * (HLG_PEAK_NITS / REFERENCE_WHITE_NITS))[..., None]
    if frame.color_primaries != ColorPrimaries.BT709:
        light = cv2.transform(light, BT2020_TO_BT709).clip(min=0)
    # A Reinhard curve above the knee, applied to the largest channel so that hue is preserved.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2])
    peak = peak.clip(min=TONE_CURVE_KNEE)
    excess, headroom = peak - TONE_CURVE_KNEE, 1 - TONE_CURVE_KNEE
    light *= ((TONE_CURVE_KNEE + headroom * excess / (excess + headroom)) / peak)[..., None]
    return np.asarray(255 * light ** (1 / SDR_GAMMA) + 0.5, np.uint8)


@cache
def _get_linearization_table(transfer: int) -> FloatArray:
    """Return the linear light of each 16-bit code, by ITU-R BT.2100.

    PQ gives display light relative to reference white, and HLG gives scene light from 0 to 1.
    """
    signal = np.linspace(0, 1, 2**16)
    if transfer == ColorTrc.SMPTE2084:
        m1, m2, c1, c2, c3 = 0.1593017578125, 78.84375, 0.8359375, 18.8515625, 18.6875
        power = signal ** (1 / m2)
        nits = 10_000 * ((power - c1).clip(min=0) / (c2 - c3 * power)) ** (1 / m1)
        return np.asarray(nits / REFERENCE_WHITE_NITS, np.float32)
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    return np.asarray(light, np.float32)
