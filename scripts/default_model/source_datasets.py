"""Readers for the public datasets of the `-start` recipes."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from person_search.data.datasets.base import xywh_to_xyxy
from person_search.data.transforms import Sample
from person_search.media.image import read_image
from person_search.structures import (
    UNLABELLED,
    BoolArray,
    FloatArray,
    ImageArray,
    box_area,
    box_intersection,
    clip_boxes,
)

# Each sequence's frame stride. PETS09-S2L1 and TUD-Stadtmitte are kept for testing.
MOT_STRIDES = {"MOT16-09": 5, "MOT16-11": 6, "KITTI-17": 5, "TUD-Campus": 4}
MOT_PERSON_CLASSES = 1, 2, 7  # MOT16's classes for people who walk, ride and stand
MIN_BOX_VISIBILITY, MIN_IDENTITY_VISIBILITY = 0.3, 0.65
COCO_PERSON, YOLO_PERSON = 1, 0


def read_mot(root: Path) -> Iterator[Sample]:
    """Yield frames in which people below `MIN_IDENTITY_VISIBILITY` are unlabelled."""
    for number, (name, stride) in enumerate(MOT_STRIDES.items(), start=1):
        rows = np.loadtxt(root / name / "gt" / "gt.txt", delimiter=",")
        if has_classes := rows.shape[1] == 9:
            rows = rows[np.isin(rows[:, 7], MOT_PERSON_CLASSES)]
        for path in sorted((root / name / "img1").glob("*.jpg"))[::stride]:
            frame_rows, pixels = rows[rows[:, 0] == int(path.stem)], read_image(path)
            boxes = clip_boxes(xywh_to_xyxy(frame_rows[:, 2:6]), *pixels.shape[:2])
            visibility = frame_rows[:, 8] if has_classes else _estimate_visibility(boxes)
            identities = np.where(
                visibility < MIN_IDENTITY_VISIBILITY, UNLABELLED, 1000 * number + frame_rows[:, 1]
            )
            keep = (visibility >= MIN_BOX_VISIBILITY) & (box_area(boxes) > 0)
            yield Sample(pixels, boxes[keep], identities[keep].astype(np.int64))


def compute_coverage(boxes: FloatArray, others: FloatArray) -> FloatArray:
    """Return the fraction (N, M) of each of `boxes` that lies inside each of `others`."""
    return np.asarray(
        box_intersection(boxes[:, None], others) / box_area(boxes).clip(min=1)[:, None]
    )


def _estimate_visibility(boxes: FloatArray) -> FloatArray:
    """Return (N,), assuming that a box with a lower bottom edge is nearer the camera."""
    is_behind = boxes[:, None, 3] < boxes[:, 3]
    return np.asarray(1 - (compute_coverage(boxes, boxes) * is_behind).max(1, initial=0))


def read_penn_fudan(root: Path) -> Iterator[tuple[Sample, list[BoolArray]]]:
    """Yield each photograph and its instance masks."""
    for path in sorted((root / "PNGImages").glob("*.png")):
        instance_ids = np.array(Image.open(root / "PedMasks" / f"{path.stem}_mask.png"))
        masks = [instance_ids == number for number in np.unique(instance_ids)[1:]]
        boxes = [Image.fromarray(mask).getbbox() for mask in masks]
        yield _make_unlabelled_sample(read_image(path), np.array(boxes, np.float32)), masks


def read_coco(coco128: Path, tiny_coco: Path) -> Iterator[Sample]:
    seen_names = set()
    for path in sorted(coco128.glob("images/*/*.jpg")):
        labels = coco128 / "object_detection" / "labels" / path.parent.name / f"{path.stem}.txt"
        if not labels.exists():
            continue
        seen_names.add(path.name)
        pixels = read_image(path)
        rows = np.array(labels.read_text().split(), np.float32).reshape(-1, 5)
        xywh = rows[rows[:, 0] == YOLO_PERSON, 1:] * np.tile(pixels.shape[1::-1], 2)
        xywh[:, :2] -= xywh[:, 2:] / 2
        yield _make_unlabelled_sample(pixels, xywh_to_xyxy(xywh))
    for split in ("train2017", "val2017"):
        root = tiny_coco / "tiny_coco"
        document = json.loads((root / "annotations" / f"instances_{split}.json").read_bytes())
        people = [item for item in document["annotations"] if item["category_id"] == COCO_PERSON]
        for image in document["images"]:
            frame_rows = [item for item in people if item["image_id"] == image["id"]]
            if image["file_name"] not in seen_names and not any(
                item["iscrowd"] for item in frame_rows
            ):
                pixels = read_image(root / split / image["file_name"])
                yield _make_unlabelled_sample(
                    pixels, xywh_to_xyxy([item["bbox"] for item in frame_rows])
                )


def _make_unlabelled_sample(pixels: ImageArray, boxes: FloatArray) -> Sample:
    return Sample(pixels, boxes, np.full(len(boxes), UNLABELLED))
