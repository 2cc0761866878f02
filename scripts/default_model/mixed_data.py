"""Writes the data of the `small` and ViT recipes in layouts that `train` reads."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from default_model import public_datasets
from default_model.hard_negatives import add_hard_negatives
from default_model.mot_sequences import read_ground_truth, track_detections
from default_model.public_datasets import Crop
from person_search import generate_scenes
from person_search.data.datasets.coco import AnnotatedImage, write_coco
from person_search.data.datasets.market1501 import GALLERY, QUERY, TRAIN
from person_search.data.datasets.registry import load_dataset
from person_search.media.image import read_image, resize_image, write_image

MOT15_SEQUENCES = "KITTI-13", "KITTI-17", "TUD-Campus"
# A static crowd, whose tracks break often and whose detections include lamps and signs.
CROWDED_SEQUENCE = "MOT17-03"


def lay_out_mixed(sources: Path, out: Path, /) -> None:
    """Write one dataset per source under OUT/crops, and the detection data as OUT/scenes.

    Args:
        sources: A directory with the datasets that docs/model-card.md lists.
        out: A new directory.
    """
    out.mkdir(parents=True)
    mot17 = [read_ground_truth(path) for path in sorted((sources / "mot17").iterdir())]
    mot15 = [read_ground_truth(sources / "mot15" / name) for name in MOT15_SEQUENCES]
    tracked = [track_detections(path) for path in sorted((sources / "mot17test").iterdir())]
    synthetic = list(_generate_synthetic_images())

    crop_datasets = {
        "market": public_datasets.read_market(sources / "market"),
        "cuhk03": public_datasets.read_cuhk03(sources / "cuhk03"),
        "cuhk01": public_datasets.read_cuhk01(sources / "cuhk01"),
        "synthetic": public_datasets.crop_labelled_people(synthetic),
        "mot": chain.from_iterable(
            sequence.crop_tracks(stride=3, max_count=14, min_height=64)
            for sequence in mot17 + mot15
        ),
        "mot-tracked": chain.from_iterable(
            sequence.crop_tracks(1, 10, 80, 90 if sequence.path.name == CROWDED_SEQUENCE else 30)
            for sequence in tracked
        ),
    }
    for name, crops in crop_datasets.items():
        _write_crops(out / "crops" / name, crops)

    rng = np.random.default_rng(0)
    negatives = _limit_size(public_datasets.read_inria_negatives(sources / "inria"), 448)
    mot17_tiles = _limit_size(chain.from_iterable(item.crop_tiles(5) for item in mot17), 640)
    other_tiles = chain(
        *(sequence.crop_tiles(4) for sequence in mot15),
        *(
            sequence.crop_tiles(12)
            for sequence in tracked
            if sequence.path.name != CROWDED_SEQUENCE
        ),
    )
    scenes = chain(
        _limit_size(public_datasets.read_coco(sources / "coco"), 544),
        _limit_size(public_datasets.read_inria(sources / "inria"), 512),
        _limit_size(public_datasets.read_penn_fudan(sources / "pennfudan"), 512),
        (add_hard_negatives(image, 0.6, rng) for image in negatives),
        (add_hard_negatives(image, 0.25, rng) for image in mot17_tiles),
        _limit_size(other_tiles, 640),
        (public_datasets.make_unlabelled_image(image.pixels, image.boxes) for image in synthetic),
    )
    write_coco(out / "scenes", "train", scenes)
    write_coco(out / "scenes", "test", [])


def _generate_synthetic_images() -> Iterator[AnnotatedImage]:
    with TemporaryDirectory() as directory:
        dataset = load_dataset(generate_scenes(directory, frames=160, people=80, seed=77))
        for scene in dataset.train + dataset.test:
            yield AnnotatedImage(read_image(scene.path), scene.boxes, scene.identities)


def _write_crops(root: Path, crops: Iterable[Crop]) -> None:
    """Write `crops` as the training split of a dataset in Market-1501's layout."""
    for name in (TRAIN, QUERY, GALLERY):
        (root / name).mkdir(parents=True)
    numbers: dict[Hashable, int] = defaultdict(count(1).__next__)
    for index, crop in enumerate(crops):
        name = f"{numbers[crop.identity]:04}_c{crop.camera}_{index:06}.png"
        write_image(root / TRAIN / name, crop.pixels)


def _limit_size(images: Iterable[AnnotatedImage], max_side: int) -> Iterator[AnnotatedImage]:
    for image in images:
        height, width = image.pixels.shape[:2]
        scale = min(1, max_side / max(height, width))
        yield image._replace(
            pixels=resize_image(image.pixels, round(height * scale), round(width * scale)),
            boxes=image.boxes * scale,
            ignore_boxes=image.ignore_boxes * scale,
        )
