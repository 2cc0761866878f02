"""The similarity at which a match is marked as likely.

Impostor similarities are modelled as normal, with a mean that depends on the query and the scene.
The best of N impostors then lies above that mean by a multiple of a normal quantile.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from person_search.structures import FloatArray

COHORT_SIZE = 10  # the top matches whose frames supply the impostor cohort
MIN_COHORT_IMPOSTORS = 5
SAMPLE_SIZE = 256  # the first detections of the gallery, which stand in for too small a cohort
# A sample mean that is above the first, and within the second of the model's threshold, suggests
# that the sample shows the query's own person.
TYPICAL_IMPOSTOR_MEAN, MIN_IMPOSTOR_MARGIN = 0.3, 0.3
REFERENCE_GALLERY_SIZE = 1000  # the size to which a model's threshold applies as it is
FALSE_POSITIVE_RATE = 0.1
MAX_THRESHOLD = 0.95  # similarities end at 1, so their tail is thinner than a normal one


class GalleryStatistics(NamedTuple):
    """What a search observed of its whole gallery, whether footage or an index.

    Attributes:
        detection_count: The number of detections that passed the filters and the score threshold.
        sample_similarities: The query's similarities to the first `SAMPLE_SIZE` of them.
    """

    detection_count: int
    sample_similarities: FloatArray


def compute_likely_threshold(
    model_threshold: float,
    gallery: GalleryStatistics,
    cohort: Sequence[FloatArray],
    model_impostor_mean: float = 0,
) -> float:
    """Return `model_threshold`, scaled for the gallery's size and shifted by its impostor mean.

    Args:
        model_threshold: The model's match threshold.
        gallery: The gallery's size, and a sample of it.
        cohort: For each distinct frame of the top `COHORT_SIZE` matches, the query's similarities
            (N,) to everyone in it.
        model_impostor_mean: The mean impostor similarity where the model was calibrated. The
            constants above assume 0, so similarities are first mapped from [this, 1] to [0, 1].
    """
    origin, span = model_impostor_mean, 1 - model_impostor_mean
    margin = (model_threshold - origin) / span
    sample, *frames = ((array - origin) / span for array in (gallery.sample_similarities, *cohort))
    mean = _estimate_impostor_mean(margin, sample, frames)
    threshold = mean + margin * get_size_factor(gallery.detection_count)
    return origin + span * min(threshold, max(MAX_THRESHOLD, margin))


def get_size_factor(detection_count: int) -> float:
    """Return the best impostor's lead over the mean, relative to that in the reference gallery."""
    return _get_quantile(detection_count) / _get_quantile(REFERENCE_GALLERY_SIZE)


def _get_quantile(sample_count: int) -> float:
    """Return what the largest of these standard normals exceeds at `FALSE_POSITIVE_RATE`."""
    return NormalDist().inv_cdf((1 - FALSE_POSITIVE_RATE) ** (1 / sample_count))


def _estimate_impostor_mean(
    model_threshold: float, sample: FloatArray, cohort: Sequence[FloatArray]
) -> float:
    # At most one person in a frame is the query, so all but the most similar are impostors.
    impostors = np.concatenate([np.sort(frame)[:-1] for frame in cohort])
    if len(impostors) >= MIN_COHORT_IMPOSTORS:
        return max(0.0, float(np.median(impostors)))
    sample = sample[sample < model_threshold]
    max_mean = max(TYPICAL_IMPOSTOR_MEAN, model_threshold - MIN_IMPOSTOR_MARGIN)
    return float(np.clip(sample.mean(), 0, max_mean)) if len(sample) else max_mean
