import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.random import default_rng
from torch.utils.data import DataLoader

import person_search
from person_search.config.loader import load_recipe
from person_search.data.train_datasets import CropDataset, FrameDataset, JitteredCropDataset
from person_search.data.transforms import MEAN_COLOR, Sample, augment_crop, random_window
from person_search.media.image import write_image
from person_search.structures import BACKGROUND, UNLABELLED, Scene

# Identity i is a block in colour channel i. The last is taller than a mosaic.
BOXES = np.array([[0, 30, 40, 130], [150, 90, 180, 170], [330, 0, 400, 380]], np.float32)
WINDOW = {"collage": None, "window": [320, 320], "scale": [0.5, 1.2], "stretch": [0.8, 1.25]}
GEOMETRIES = [{"collage": None}, {"collage": [256, 256]}, WINDOW]


@pytest.fixture
def scene(tmp_path):
    pixels = np.zeros((384, 512, 3), np.uint8)
    for channel, (left, top, right, bottom) in enumerate(BOXES.astype(int)):
        pixels[top:bottom, left:right, channel] = 200
    write_image(tmp_path / "blocks.png", pixels)
    return Scene("blocks", tmp_path / "blocks.png", BOXES, np.arange(3))


def create_frame_dataset(scene, data_overrides=None):
    recipe = load_recipe("fast", {"data": data_overrides or {}})
    return FrameDataset([scene], recipe.model, recipe.data, 0)


def get_samples(dataset, count):
    return [dataset.get_sample(position) for position in range(count)]


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_boxes_and_identities_follow_their_pixels(scene, geometry):
    identities = set()
    for image, target in get_samples(create_frame_dataset(scene, geometry), 30):
        for box, identity in zip(target["boxes"], target["person_ids"].tolist(), strict=True):
            left, top, right, bottom = box.round().int().tolist()
            assert (image[identity, top:bottom, left:right] > 80).float().mean() > 0.9
            identities.add(identity)
    assert identities == {0, 1, 2}


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_ignore_regions_follow_their_pixels(scene, geometry):
    scene = replace(
        scene,
        boxes=BOXES[:2],
        identities=np.arange(2),
        ignore_boxes=BOXES[2:],
        background_weight=0.5,
    )
    region_area = 0
    for image, target in get_samples(create_frame_dataset(scene, geometry), 30):
        is_region = (image[2] > 80) & (image[0] == 0)
        region_area += is_region.sum()
        for left, top, right, bottom in target["ignore_boxes"].round().int().tolist():
            is_region[top:bottom, left:right] = False
        assert is_region.sum() < 0.01 * is_region.numel()
        assert target["background_weight"] == 0.5
    assert region_area > 50000


def test_random_window_turns_truncated_people_into_ignore_regions():
    boxes = np.float32([[0, 0, 100, 20], [0, 20, 300, 50], [0, 50, 100, 60]])
    sample = Sample(np.zeros((60, 100, 3), np.uint8), boxes, np.arange(3))

    window = random_window(sample, (80, 100), default_rng(0))

    assert window.identities.tolist() == [0]
    assert (window.ignore_boxes - window.boxes[0, [0, 1, 0, 1]]).tolist() == [
        [0, 20, 100, 50],
        [0, 50, 100, 60],
    ]
    assert (window.pixels == MEAN_COLOR).all(2).mean() == 0.25


def test_whole_frames_follow_the_last_mosaic(scene):
    mosaics, frames = (create_frame_dataset(scene, {"collage": size}) for size in ([96, 96], None))
    actual = create_frame_dataset(scene, {"collage": [96, 96], "collages": 2})
    for position, expected in enumerate([mosaics, mosaics, frames, frames]):
        assert actual.get_sample(position)[0].equal(expected.get_sample(position)[0])


def test_sample_depends_only_on_its_position(scene):
    dataset = create_frame_dataset(scene)
    worker_copy = pickle.loads(pickle.dumps(dataset))
    images = [image for image, _ in get_samples(dataset, 3)]
    assert worker_copy.get_sample(2)[0].equal(images[2])
    assert not images[1].equal(images[2])


def test_jittered_crops_alternate_people_and_background(scene):
    dataset = JitteredCropDataset(create_frame_dataset(scene), include_background=True)
    samples = get_samples(dataset, 60)
    for crop, identity in samples[::2]:
        assert 0.6 < (crop[identity] > 80).float().mean() <= 1
    assert {label for _, label in samples[1::2]} == {BACKGROUND}
    assert np.mean([(crop > 80).any(0).float().mean() for crop, _ in samples[1::2]]) < 0.25


def test_background_crops_avoid_ignore_regions(scene):
    scene = replace(scene, boxes=BOXES[:1], identities=np.arange(1), ignore_boxes=BOXES[1:])
    dataset = JitteredCropDataset(create_frame_dataset(scene), include_background=True)
    assert not any(crop[1:].any() for crop, _ in get_samples(dataset, 100))


def test_per_identity_samples_each_identity_equally_often(scene):
    long_track = 20 * [replace(scene, boxes=BOXES[:1], identities=np.arange(1))]
    config = load_recipe("bnneck", {"data": {"shift": 0, "erase": 0}}).data

    samples = get_samples(CropDataset([scene, *long_track], (32, 16), config, 0), 24)

    groups = np.reshape([identity for _, identity in samples], (2, 3, 4))
    assert (np.sort(groups, axis=1) == np.arange(3)[:, None]).all()
    assert all((crop[identity] == 200).all() for crop, identity in samples)


@pytest.mark.parametrize("fraction", [0, 0.25])
def test_crop_dataset_includes_unlabelled_fraction(scene, fraction):
    scene = replace(scene, identities=np.array([0, 1, UNLABELLED]))
    dataset = CropDataset([scene], (32, 16), load_recipe("pcb").data, 0, fraction)
    unlabelled = [crop for crop, label in get_samples(dataset, 40) if label == UNLABELLED]
    assert len(unlabelled) == 40 * fraction
    assert all((crop[2] == 200).all() for crop in unlabelled)


def test_trim_enlarges_the_centre_of_half_the_crops():
    pixels = np.zeros((100, 100, 3), np.uint8)
    pixels[30:70, 30:70] = 200
    config = load_recipe("pcb", {"data.trim": 0.2}).data
    crops = [augment_crop(pixels, config, default_rng(seed)) for seed in range(200)]

    area_ratios = np.array([crop.mean() for crop in crops]) / pixels.mean()

    assert 0.4 < (area_ratios == 1).mean() < 0.6
    assert area_ratios.min() == 1
    assert 2 < area_ratios.max() < 1 / 0.6**2


def test_random_erasing_has_the_published_area_range_and_does_not_modify_the_cache(scene):
    dataset = CropDataset([scene], (128, 64), load_recipe("bnneck").data, 0)
    color = torch.tensor(MEAN_COLOR)[:, None, None]
    areas = np.array(
        [(crop == color).all(0).float().mean() for crop, _ in get_samples(dataset, 200)]
    )
    assert 0.4 < (areas > 0).mean() < 0.6
    assert 0.018 < areas[areas > 0].min() < areas.max() < 0.41


def test_create_dataset_works_with_a_data_loader(scenes):
    statistics = person_search.inspect(scenes)["train"]
    frames = person_search.create_dataset("fast", scenes)
    assert len(list(frames)) == statistics["frames"]
    assert frames.identity_count == statistics["identities"]
    first_image, _ = frames[0]
    frames.set_epoch(1)
    assert not frames[0][0].equal(first_image)

    crops, labels = next(iter(DataLoader(person_search.create_dataset("pcb-cpu", scenes), 5)))
    assert (crops.shape, crops.dtype, labels.shape) == ((5, 3, 192, 48), torch.uint8, (5,))
