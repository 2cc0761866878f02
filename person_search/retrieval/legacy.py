"""How a video in an index of format 1 differs from the same video as it is decoded now.

Format 1 ignored the pixel aspect ratio, flips and HDR, kept clock jumps, took the times of an AVI
from its chunk count, and did not record gaps.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from person_search.media.demuxer import MAX_PAUSE_SECONDS, Demuxer
from person_search.media.display import is_hdr
from person_search.media.video import read_video_frame
from person_search.structures import FloatArray

# The display matrix of each number of counterclockwise quarter turns.
QUARTER_TURNS = (1, 0, 0, 1), (0, -1, 1, 0), (-1, 0, 0, -1), (0, 1, -1, 0)
HOLE_TOLERANCE_SECONDS = 2


class LegacyDifferences(NamedTuple):
    """What a video's header and stored times show, without decoding all of it.

    Attributes:
        affine: The transform (2, 3) from stored boxes to display pixels, if they differ.
        has_other_colors: Whether the video is HDR.
        has_other_times: Whether the stored times may name other frames now.
        has_holes: Whether the stored times leave part of the video out.
    """

    affine: FloatArray | None = None
    has_other_colors: bool = False
    has_other_times: bool = False
    has_holes: bool = False

    @property
    def has_other_pixels(self) -> bool:
        return self.affine is not None or self.has_other_colors

    @property
    def is_outdated(self) -> bool:
        return self.has_other_pixels or self.has_other_times or self.has_holes

    def transform_boxes(self, boxes: FloatArray) -> FloatArray:
        """Return stored `boxes` (N, 4) in display pixels."""
        if self.affine is None:
            return boxes
        corners = boxes[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2)
        corners = corners @ self.affine[:, :2].T + self.affine[:, 2]
        return np.hstack([corners.min(1), corners.max(1)]).astype(boxes.dtype)


def find_legacy_differences(
    path: Path, times: Sequence[float], rate: float, *, is_finished: bool
) -> LegacyDifferences:
    """Compare the video at `path` with the frame `times` that format 1 stored at `rate`."""
    frame = read_video_frame(path, 0)
    geometry = frame.geometry
    matrix = QUARTER_TURNS[round(frame.decoded.rotation / 90) % 4]
    old, new = (
        np.vstack([variant.get_affine()[0], [0, 0, 1]])
        for variant in (geometry._replace(pixel_aspect_ratio=1, matrix=matrix), geometry)
    )
    affine = None if np.allclose(old, new) else (new @ np.linalg.inv(old))[:2]
    with Demuxer(path) as demuxer:
        end = demuxer.duration if is_finished else 0
        longest_hole = np.diff([0, *times, end]).max() - 2 / rate
        has_holes = bool(longest_hole > HOLE_TOLERANCE_SECONDS)
        if demuxer.format_name in ("avi", "asf"):
            has_other_times = has_holes or demuxer.stream.video_delay > 0
        else:
            has_other_times = demuxer.has_discontinuities and longest_hole > MAX_PAUSE_SECONDS - 1
    return LegacyDifferences(affine, is_hdr(frame.decoded), bool(has_other_times), has_holes)
