"""Writes the `-start` recipes' data: `crops` for identities, and `scenes` for detection."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.random import Generator

from default_model import copy_paste, source_datasets
from person_search.config.loader import load_recipe
from person_search.data.datasets.coco import AnnotatedImage, write_coco
from person_search.data.datasets.market1501 import GALLERY, QUERY, TRAIN
from person_search.data.datasets.registry import load_dataset
from person_search.data.datasets.synthetic import generate_scenes
from person_search.data.transforms import Sample
from person_search.media.image import crop_image, read_image, resize_image, write_image
from person_search.structures import UNLABELLED

HELD_OUT_IDENTITY_COUNT = 50  # of Market-1501's training identities, for the match threshold
IDENTITY_OFFSET = 10_000  # above Market-1501's numbers
CUTOUT_IDENTITY_OFFSET, BACKGROUNDS_PER_CUTOUT = 9000, 5  # above the tracks' identities
MIN_CROP_COUNT, MAX_CROP_COUNT = 4, 24  # of each new person
MIN_CROP_HEIGHT, MIN_BOX_HEIGHT = 64, 20  # pixels, in the source and at the network's scale
PASTED_SCENE_COUNT, PASTED_CROP_COUNT = 330, 1200


def lay_out(
    out: Path, /, *, market: Path, mot: Path, penn_fudan: Path, coco128: Path, tiny_coco: Path
) -> None:
    """Write the training data of default-start and small-start into a new directory."""
    out.mkdir(parents=True)
    rng = np.random.default_rng(0)
    train_paths = _copy_market(market, out / "crops", rng)
    tracked = [*source_datasets.read_mot(mot), *_generate_samples()]
    masked_samples = list(source_datasets.read_penn_fudan(penn_fudan))
    photographs = chain(
        (sample for sample, _ in masked_samples), source_datasets.read_coco(coco128, tiny_coco)
    )
    scenes = [_resize_for_detection(sample) for sample in chain(tracked, photographs)]
    cutouts = [item for masked in masked_samples for item in copy_paste.extract_cutouts(*masked)]
    composites = [
        copy_paste.replace_background(person, CUTOUT_IDENTITY_OFFSET + number, scenes, rng)
        for number, person in enumerate(cutouts)
        for _ in range(BACKGROUNDS_PER_CUTOUT)
    ]
    _add_crops([*tracked, *composites], out / "crops" / TRAIN, rng)

    people = 3 * cutouts + [
        copy_paste.feather_crop(read_image(path)) for path in train_paths[:PASTED_CROP_COUNT]
    ]
    backgrounds = [scene for scene in scenes if not len(scene.boxes)]
    for index in rng.permutation(len(scenes))[:PASTED_SCENE_COUNT]:
        scenes.append(copy_paste.paste_people(scenes[index], people, backgrounds, rng))
    write_coco(out / "scenes", "train", (AnnotatedImage(*scene) for scene in scenes))
    write_coco(out / "scenes", "test", [])


def _copy_market(market: Path, out: Path, rng: Generator) -> list[Path]:
    """Split Market-1501's training half, and return the crops to train on, shuffled."""
    paths = sorted((market / TRAIN).glob("*.jpg"))
    held_out = set(
        rng.permutation(sorted({path.name[:4] for path in paths}))[:HELD_OUT_IDENTITY_COUNT]
    )
    views: Counter[str] = Counter()
    for path in paths:
        views[view := path.name[:7]] += 1  # an identity and a camera
        directory = TRAIN if view[:4] not in held_out else QUERY if views[view] == 1 else GALLERY
        (out / directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, out / directory)
    train_paths = sorted((out / TRAIN).iterdir())
    return [train_paths[index] for index in rng.permutation(len(train_paths))]


def _generate_samples() -> Iterator[Sample]:
    with TemporaryDirectory() as directory:
        for scene in load_dataset(generate_scenes(directory, frames=72, people=30, seed=1)).train:
            yield Sample(read_image(scene.path), scene.boxes, scene.identities)


def _add_crops(samples: list[Sample], directory: Path, rng: Generator) -> None:
    crops = defaultdict(list)
    for sample in samples:
        for box, identity in zip(sample.boxes, sample.identities.tolist(), strict=True):
            sides = box[2:] - box[:2]
            if identity != UNLABELLED and sides[1] >= MIN_CROP_HEIGHT:
                jittered = box + rng.normal(0, 0.04, 4) * np.tile(sides, 2)  # like a detection
                crops[identity].append(resize_image(crop_image(sample.pixels, jittered), 128, 64))
    for identity, views_of_identity in crops.items():
        for index in rng.permutation(len(views_of_identity))[
            : MAX_CROP_COUNT * (len(views_of_identity) >= MIN_CROP_COUNT)
        ]:
            write_image(
                directory / f"{IDENTITY_OFFSET + identity}_c0_{index}.jpg", views_of_identity[index]
            )


def _resize_for_detection(sample: Sample) -> Sample:
    """Return `sample` at the network's scale, without identities: only crops train those."""
    model = load_recipe("fast").model
    assert model.kind == "joint"
    pixels, boxes, *_ = sample.resize(*model.frames.get_input_size(*sample.pixels.shape[:2]))
    boxes = boxes[boxes[:, 3] - boxes[:, 1] >= MIN_BOX_HEIGHT]
    return Sample(pixels, boxes, np.full(len(boxes), UNLABELLED))
