"""Crops and detection samples from MOTChallenge sequences, with or without ground truth."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from default_model.public_datasets import (
    PARTIAL_BACKGROUND_WEIGHT,
    SPARSE_BACKGROUND_WEIGHT,
    Crop,
    make_unlabelled_image,
)
from person_search.data.datasets.base import xywh_to_xyxy
from person_search.data.datasets.coco import AnnotatedImage
from person_search.media.image import crop_image, read_image
from person_search.structures import (
    BoolArray,
    FloatArray,
    ImageArray,
    IntArray,
    box_area,
    box_intersection,
    box_iou,
    clip_boxes,
)

PERSON_CLASSES, IGNORED_CLASSES = (1, 2, 7), (8, 12)
CYCLIST_CLASS = 2
MIN_DETECTION_VISIBILITY, MIN_CROP_VISIBILITY = 0.2, 0.7
MIN_TILE_WIDTH, MIN_AREA_IN_TILE = 640, 0.3
# For linking a benchmark's detections into tracks.
MIN_SCORE, CONFIDENT_SCORE = 0.5, 0.9
MIN_LINK_IOU, MAX_LINK_COVERAGE, MAX_FRAME_GAP = 0.55, 0.6, 3


@dataclass(frozen=True)
class MotSequence:
    """The N boxes of a sequence."""

    path: Path
    frames: IntArray
    identities: IntArray
    boxes: FloatArray
    is_person: BoolArray  # otherwise an ignore region
    is_identifiable: BoolArray
    background_weight: float

    def read_frame(self, frame: int) -> ImageArray:
        return read_image(self.path / "img1" / f"{frame:06}.jpg")

    def crop_tracks(
        self, stride: int, max_count: int, min_height: int, min_count: int = 3
    ) -> Iterator[Crop]:
        """Yield at most `max_count` evenly spaced crops of each track with `min_count` or more."""
        is_tall = self.boxes[:, 3] - self.boxes[:, 1] >= min_height
        is_usable = self.is_identifiable & is_tall & (self.frames % stride == 0)
        rows_by_frame = defaultdict(list)
        for identity in np.unique(self.identities[is_usable]):
            rows = np.flatnonzero(is_usable & (self.identities == identity))
            if len(rows) >= min_count:
                indices = np.linspace(0, len(rows) - 1, max_count).round().astype(int)
                for row in rows[np.unique(indices)]:
                    rows_by_frame[int(self.frames[row])].append(row)
        for frame, frame_rows in sorted(rows_by_frame.items()):
            pixels = self.read_frame(frame)
            for row in frame_rows:
                key = self.path.name, int(self.identities[row])
                yield Crop(crop_image(pixels, self.boxes[row]), key, frame)

    def crop_tiles(self, stride: int) -> Iterator[AnnotatedImage]:
        """Yield the left, middle and right square of wide frames in turn, to keep people large."""
        for index, frame in enumerate(np.unique(self.frames)[::stride].tolist()):
            pixels, rows = self.read_frame(frame), self.frames == frame
            height, width = pixels.shape[:2]
            tile_width = min(width, max(height, MIN_TILE_WIDTH))
            left = (width - tile_width) * (index % 3) // 2
            boxes = self.boxes[rows] - np.array([left, 0, left, 0], np.float32)
            clipped = clip_boxes(boxes, height, tile_width)
            area_in_tile = box_area(clipped) / box_area(boxes).clip(min=1)
            is_ignored = ~self.is_person[rows] | (area_in_tile < MIN_AREA_IN_TILE)
            yield make_unlabelled_image(
                pixels[:, left : left + tile_width],
                clipped[area_in_tile > 0],
                is_ignored[area_in_tile > 0],
                self.background_weight,
            )


def read_ground_truth(path: Path) -> MotSequence:
    rows = np.loadtxt(path / "gt" / "gt.txt", np.float32, delimiter=",")
    if has_classes := rows.shape[1] == 9:
        rows = rows[np.isin(rows[:, 7], PERSON_CLASSES + IGNORED_CLASSES)]
    frames, identities = rows[:, :2].astype(np.int64).T
    boxes = xywh_to_xyxy(rows[:, 2:6], origin=1)
    if has_classes:
        is_person = np.isin(rows[:, 7], PERSON_CLASSES)
        visibility: FloatArray = rows[:, 8]
        is_on_foot = is_person & (rows[:, 7] != CYCLIST_CLASS)
    else:
        is_person = is_on_foot = rows[:, 6] > 0
        height, width = read_image(path / "img1" / "000001.jpg").shape[:2]
        visibility = _estimate_visibility(frames, boxes, height, width)
    return MotSequence(
        path,
        frames,
        identities,
        boxes,
        is_person & (visibility >= MIN_DETECTION_VISIBILITY),
        is_on_foot & (visibility >= MIN_CROP_VISIBILITY),
        1 if has_classes else PARTIAL_BACKGROUND_WEIGHT,
    )


def track_detections(path: Path) -> MotSequence:
    """Link the benchmark's detections by IoU. A track ends at an occlusion, to avoid switches."""
    rows = np.loadtxt(path / "det" / "det.txt", np.float32, delimiter=",")
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    frames, scores = rows[:, 0].astype(np.int64), rows[:, 6]
    boxes = xywh_to_xyxy(rows[:, 2:6], origin=1)
    identities, coverage = np.arange(len(rows)), np.ones(len(rows))
    last_rows: dict[int, int] = {}  # by identity
    for frame in np.unique(frames):
        current = np.flatnonzero((frames == frame) & (scores > MIN_SCORE))
        overlaps = box_intersection(boxes[current, None], boxes[current])
        np.fill_diagonal(overlaps, 0)
        coverage[current] = overlaps.max(1, initial=0) / box_area(boxes[current])
        previous = [row for row in last_rows.values() if frame - frames[row] <= MAX_FRAME_GAP]
        iou = box_iou(boxes[previous][:, None], boxes[current])
        for old, new in zip(*linear_sum_assignment(iou, maximize=True), strict=True):
            if iou[old, new] > MIN_LINK_IOU and coverage[current[new]] < MAX_LINK_COVERAGE:
                identities[current[new]] = identities[previous[old]]
        last_rows = {int(identities[row]): row for row in (*previous, *current)}
    is_person = scores > CONFIDENT_SCORE
    is_identifiable = is_person & (1 - coverage > MIN_CROP_VISIBILITY)
    return MotSequence(
        path, frames, identities, boxes, is_person, is_identifiable, SPARSE_BACKGROUND_WEIGHT
    )


def _estimate_visibility(
    frames: IntArray, boxes: FloatArray, height: int, width: int
) -> FloatArray:
    """Return (N,) for MOT15, which has no such column. A lower bottom edge is nearer the camera."""
    is_nearer = (frames[:, None] == frames) & (boxes[:, None, 3] < boxes[:, 3])
    covered = [
        box_intersection(box, boxes[nearer]).sum()
        for box, nearer in zip(boxes, is_nearer, strict=True)
    ]
    return np.asarray((box_area(clip_boxes(boxes, height, width)) - covered) / box_area(boxes))
