"""Fixed images on which int8 ranges are calibrated and a reduced precision is checked.

The user's frames are not used, so no frame's result depends on the frames before it.
"""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from person_search.data.datasets.synthetic import HEIGHT, WIDTH, draw_unlabelled_people
from person_search.inference.device import Runtime
from person_search.inference.predictor import JointPredictor, build_predictor
from person_search.media.image import read_image, resize_image
from person_search.models.base import BaseNetwork
from person_search.structures import FloatArray, ImageArray, People, box_iou

PHOTOGRAPHS = "china.jpg", "flower.jpg"
MAX_PROPOSALS = 48  # in each image
COMPARED_DETECTIONS = 8  # in each image
# A precision that misses either bound is not chosen automatically.
MIN_MEDIAN_COSINE = 0.98
MAX_MEDIAN_SCORE_DIFFERENCE = 0.03


def run_calibration_images(
    network: BaseNetwork, runtime: Runtime, seed: int, *, embed: bool = True
) -> list[People]:
    """Run `network`, and return each image's detections.

    Args:
        network: Any network. A crop model gets the ground truth boxes.
        runtime: Its device and precision.
        seed: The seed of the synthetic people.
        embed: Whether a joint network runs its embedder too. If not, embeddings have length 0.
    """
    predictor = build_predictor(network, runtime)

    def run_image(image: ImageArray, gt_boxes: FloatArray) -> People:
        if isinstance(predictor, JointPredictor):
            multiplier = min(1, MAX_PROPOSALS / predictor.network.config.proposals.test_count)
            options = {"scale": 1, "proposal_multiplier": multiplier}
            if embed:
                return predictor.encode_image(image).detect(0, **options)
            boxes, scores = predictor.encode_image(image).detect_boxes(0, **options)
            return People(boxes, scores, boxes[:, :0])
        embeddings = predictor.encode_image(image).embed(gt_boxes)
        return People(gt_boxes, np.ones(len(gt_boxes)), embeddings)

    return [run_image(image, gt_boxes) for image, gt_boxes in _get_calibration_images(seed)]


def outputs_match(expected: list[People], actual: list[People]) -> bool:
    """Return whether the top-scoring `expected` detections have close matches in `actual`.

    Embedding the same boxes would be too weak a check: small errors change which of two
    overlapping boxes survives NMS, and some weights embed those two very differently.
    """
    cosines: list[float] = []
    score_differences: list[float] = []
    for reference, candidates in zip(expected, actual, strict=True):
        reference = reference[:COMPARED_DETECTIONS]
        if not (len(reference) and len(candidates)):
            return False
        matches = candidates[box_iou(reference.boxes[:, None], candidates.boxes).argmax(1)]
        cosines += list((reference.embeddings * matches.embeddings).sum(1))
        score_differences += list(abs(reference.scores - matches.scores))
    return bool(
        np.median(cosines) >= MIN_MEDIAN_COSINE
        and np.median(score_differences) <= MAX_MEDIAN_SCORE_DIFFERENCE
    )


@cache
def _get_calibration_images(seed: int) -> list[tuple[ImageArray, FloatArray]]:
    """Return scikit-learn's two sample photographs with synthetic people, and their boxes."""
    # By path, because importing scikit-learn takes a second and starts joblib.
    directory = Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/images")))
    rng = np.random.default_rng(seed)
    photographs = (read_image(directory / name)[:, :: (-1) ** seed] for name in PHOTOGRAPHS)
    images = [resize_image(photograph, HEIGHT, WIDTH) for photograph in photographs]
    return [(image, np.array(draw_unlabelled_people(image, rng), np.float32)) for image in images]
