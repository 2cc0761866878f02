"""The model card's figures on the validation sets, whose scenes no shipped model trains on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import person_search
from default_model.likely_rates import Search, compute_likely_rates, make_frame
from default_model.mot_sequences import MotSequence, read_ground_truth
from default_model.public_datasets import Crop, read_viper
from person_search.structures import BoolArray, FloatArray, IntArray, box_iou, clip_boxes

SEQUENCES = "ETH-Bahnhof", "PETS09-S2L1", "TUD-Stadtmitte"
MIN_FRAME_GAP = 28
MIN_HEIGHT, MATCH_IOU, FALSE_POSITIVE_IOU = 80, 0.5, 0.2
GALLERY_SIZES = 10, 30, 100, 300, None
MAX_QUERY_COUNT = 400
UHD_SIZE = 2160, 3840


class EmbeddedCrops(NamedTuple):
    embeddings: FloatArray  # (N, D)
    identities: IntArray  # (N,)
    cameras: IntArray  # (N,), the frame numbers in a sequence
    min_gap: int  # between the cameras of a query and of its gallery

    def get_gallery_mask(self, query: int) -> BoolArray:
        return np.asarray(abs(self.cameras - self.cameras[query]) >= self.min_gap)


def reid(sources: Path, /, *, model: str | None = None, threshold: float | None = None) -> None:
    """Print each validation set's mAP on true boxes, and its rates of likely matches.

    Args:
        sources: A directory with the datasets that docs/model-card.md lists.
        model: The model.
        threshold: A match threshold to try instead of the model's.
    """
    loaded = person_search.load(model)
    predictor, _ = loaded.build_predictor([])
    for name, crops, min_gap in _read_validation_crops(sources):
        data = EmbeddedCrops(
            predictor.embed_crops([crop.pixels for crop in crops]),
            np.unique([str(crop.identity) for crop in crops], return_inverse=True)[1],
            np.array([crop.camera for crop in crops]),
            min_gap,
        )
        print(f"{name}: mAP {compute_map(data):.1%}")
        for size in GALLERY_SIZES if threshold or loaded.threshold else ():
            rates = compute_likely_rates(sample_searches(data, size), threshold or loaded.threshold)
            print(f"  gallery of {size or 'all'}: {rates}")


def detection(sources: Path, /, *, model: str | None = None, step: int = 5) -> None:
    """Print the recall of tall, mostly visible people in every STEP-th frame, and in 4K mosaics."""
    loaded = person_search.load("histogram", detector=model or "default")
    for name in SEQUENCES:
        sequence = read_ground_truth(sources / "mot15" / name)
        frames = np.unique(sequence.frames)[::step].tolist()
        images = [sequence.read_frame(frame) for frame in frames]
        boxes = [people.boxes for people in loaded.find(images)]
        pairs = zip(frames, boxes, strict=True)
        matches = [_match_boxes(sequence, *pair, images[0].shape[:2]) for pair in pairs]
        is_found, is_false = map(np.concatenate, zip(*matches, strict=True))
        print(f"{name}: recall {is_found.mean():.1%}, {is_false.mean():.1%} match no true box")

        height, width = images[0].shape[:2]
        offsets = [
            (x, y)
            for y in range(0, UHD_SIZE[0] - height + 1, height)
            for x in range(0, UHD_SIZE[1] - width + 1, width)
        ]
        indices = np.linspace(0, len(frames) - 1, len(offsets)).astype(int)
        mosaic = np.zeros((*UHD_SIZE, 3), np.uint8)
        for index, (x, y) in zip(indices, offsets, strict=True):
            mosaic[y : y + height, x : x + width] = images[index]
        [people] = loaded.find([mosaic])
        found_alone = found_in_mosaic = 0
        for index, (x, y) in zip(indices, offsets, strict=True):
            shifted = people.boxes - np.array([x, y, x, y], np.float32)
            is_found, _ = _match_boxes(sequence, frames[index], shifted, (height, width))
            found_in_mosaic += int(is_found.sum())
            found_alone += matches[index][0].sum()
        print(f"  {len(offsets)} frames tiled in 4K: {found_in_mosaic} found, {found_alone} alone")


def compute_map(data: EmbeddedCrops) -> float:
    """Return the mean over identities of their queries' average precision."""
    by_identity: dict[int, list[float]] = {}
    for query, identity in enumerate(data.identities.tolist()):
        mask = data.get_gallery_mask(query)
        order = np.argsort(-data.embeddings[mask] @ data.embeddings[query])
        if len(ranks := np.flatnonzero(data.identities[mask][order] == identity) + 1):
            precisions = np.arange(1, len(ranks) + 1) / ranks
            by_identity.setdefault(identity, []).append(precisions.mean())
    return float(np.mean([np.mean(values) for values in by_identity.values()]))


def sample_searches(data: EmbeddedCrops, gallery_size: int | None) -> list[Search]:
    """Return searches among `gallery_size` impostors' crops, with one crop of the person."""
    rng, searches = np.random.default_rng(0), []
    frames = [make_frame(embedding[None]) for embedding in data.embeddings]
    for query in rng.permutation(len(frames))[:MAX_QUERY_COUNT].tolist():
        mask, is_same = data.get_gallery_mask(query), data.identities == data.identities[query]
        if (mask & is_same).any():
            impostors = rng.permutation(np.flatnonzero(mask & ~is_same))[:gallery_size]
            positive = frames[rng.choice(np.flatnonzero(mask & is_same))], np.ones(1, np.bool_)
            gallery = [frames[index] for index in impostors]
            searches.append(Search(data.embeddings[query], gallery, [positive]))
    return searches


def _read_validation_crops(sources: Path) -> Iterator[tuple[str, list[Crop], int]]:
    yield "VIPeR", list(read_viper(sources / "viper")), 1
    for name in SEQUENCES:
        sequence = read_ground_truth(sources / "mot15" / name)
        yield name, list(sequence.crop_tracks(2, max_count=16, min_height=70)), MIN_FRAME_GAP


def _match_boxes(
    sequence: MotSequence, frame: int, boxes: FloatArray, size: tuple[int, ...]
) -> tuple[BoolArray, BoolArray]:
    """Return which of a frame's targets `boxes` find, and which of `boxes` are on nobody."""
    rows = sequence.frames == frame
    gt_boxes = sequence.boxes[rows]
    is_target = sequence.is_identifiable[rows] & (gt_boxes[:, 3] - gt_boxes[:, 1] >= MIN_HEIGHT)
    iou = box_iou(clip_boxes(gt_boxes, *size)[:, None], boxes)
    return iou.max(1, initial=0)[is_target] >= MATCH_IOU, iou.max(0, initial=0) < FALSE_POSITIVE_IOU
