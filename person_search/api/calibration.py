"""Fitting a match threshold to a model that was trained elsewhere."""

from pathlib import Path
from typing import Any

import numpy as np

from person_search.api.model import Model
from person_search.data.datasets.registry import load_dataset
from person_search.engine.calibration import (
    MIN_IDENTITY_COUNT,
    compute_match_threshold,
    embed_labelled_identities,
)
from person_search.errors import InputError, check_types
from person_search.inference.external_embedders import CALIBRATION_KEY, OnnxEmbedder
from person_search.retrieval.match_threshold import get_size_factor
from person_search.structures import FloatArray
from person_search.utils.file_io import check_output, is_onnx_file, write_output

MAX_IMPOSTOR_MEAN = 0.9999


@check_types
def calibrate(model: Model, data: str | Path, out: str | Path | None = None) -> dict[str, Any]:
    """Set the match threshold of `model` from labelled people whom it was not trained on.

    Args:
        model: The model, whose `threshold` and `impostor_mean` are set.
        data: A dataset of frames or crops. Its test split is used, or both splits if that has too
            few identities.
        out: For an ONNX embedder, a copy to write with the result and the preprocessing in its
            metadata. Only an earlier calibrated copy is replaced.

    Returns:
        The "threshold", the "impostor_mean", and the numbers of "identities" and "crops" used.
    """
    embedder = model.embedder
    if out is not None:
        if not isinstance(embedder, OnnxEmbedder):
            raise InputError(
                "`out` needs an ONNX embedder as the model. A weights file gets its threshold from "
                "training."
            )
        if not is_onnx_file(out):
            raise InputError(f"Expected a name that ends in .onnx, got `out={out}`.")
        check_output(Path(out), CALIBRATION_KEY, [embedder.graph.path])
    dataset = load_dataset(data)
    groups = embed_labelled_identities(embedder, dataset.test)
    if len(groups) < MIN_IDENTITY_COUNT:
        groups = embed_labelled_identities(embedder, dataset.train + dataset.test)
    if len(groups) < MIN_IDENTITY_COUNT:
        raise InputError(
            f"A match threshold needs {MIN_IDENTITY_COUNT} labelled identities, but {data} has "
            f"{len(groups)}."
        )
    mean, crop_count = _compute_impostor_mean(groups), sum(map(len, groups))
    if mean > MAX_IMPOSTOR_MEAN:
        raise InputError("The model gives everyone the same embedding. Check `normalization`.")
    # A threshold is stated for the reference gallery size, and each search scales it to its own.
    margin = (compute_match_threshold(groups) - mean) / get_size_factor(crop_count)
    model.threshold, model.impostor_mean = min(mean + margin, 1.0), mean
    if out is not None and isinstance(embedder, OnnxEmbedder):
        content = embedder.serialize_calibrated(model.threshold, mean)
        write_output(Path(out), content, CALIBRATION_KEY)
    return {
        "threshold": model.threshold,
        "impostor_mean": mean,
        "identities": len(groups),
        "crops": crop_count,
    }


def _compute_impostor_mean(groups: list[FloatArray]) -> float:
    """Return the mean similarity of embeddings from different groups, or 0 if that is negative."""
    sums = np.array([group.sum(0) for group in groups], np.float64)
    counts = np.array([len(group) for group in groups])
    total = np.square(sums.sum(0)).sum() - np.square(sums).sum()
    return max(0.0, float(total / (counts.sum() ** 2 - np.square(counts).sum())))
