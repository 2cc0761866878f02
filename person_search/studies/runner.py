"""Evaluation on one test set and protocol, with inference outputs cached between studies."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from person_search import __version__
from person_search.config.options import Protocol
from person_search.data.datasets.base import PersonSearchDataset, hash_annotations, require_frames
from person_search.errors import InputError
from person_search.evaluation.evaluator import (
    MIN_SAVED_SCORE,
    InferenceOutput,
    inference_on_crops,
    inference_on_dataset,
)
from person_search.evaluation.metrics import compute_query_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.reid_metrics import (
    check_crop_protocol,
    iter_rankings,
    score_rankings,
    select_gallery,
)
from person_search.evaluation.results import Results, load_results
from person_search.inference.protocols import Predictor
from person_search.structures import FloatArray, IntArray, Trial
from person_search.utils.logging import logger

type BoxSets = Sequence[Sequence[FloatArray]]  # each set has boxes (N, 4) for every test frame


class ModelEntry(NamedTuple):
    """A model, or any program's results file."""

    name: str
    source: Predictor | Path
    fingerprint: str = ""  # of everything that the output depends on

    @property
    def predictor(self) -> Predictor:
        assert not isinstance(self.source, Path)
        return self.source


class PerQueryMetrics(NamedTuple):
    """Arrays (Q,) over the queries that have a positive in their gallery."""

    queries: IntArray  # indices into the dataset's queries
    identities: IntArray
    ap: FloatArray
    rank: FloatArray
    recall: FloatArray  # fraction of the query's positives that were detected


def hash_values(*values: object) -> str:
    """Return 16 hexadecimal digits that identify the `repr` of `values`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class EvaluationRunner:
    dataset: PersonSearchDataset
    protocol: Protocol
    output_directory: Path

    @property
    def uses_crops(self) -> bool:
        return self.dataset.is_crop_dataset or self.protocol.crops

    @cached_property
    def trials(self) -> list[Trial]:
        return build_trials(self.dataset, self.protocol)

    def check_protocol(self) -> None:
        """Raise `InputError` for an invalid protocol, before any inference."""
        if self.uses_crops:
            check_crop_protocol(self.dataset, self.protocol)
        else:
            _ = self.trials

    def run_inference(self, entry: ModelEntry, *, embed_gt: bool = True) -> InferenceOutput:
        """Return the detections and, for a model with `embed_gt`, the ground truth's embeddings."""
        if isinstance(entry.source, Path):
            return InferenceOutput(load_results(entry.source, self.dataset), [])
        gt_boxes = [scene.boxes for scene in self.dataset.test]
        box_sets = [gt_boxes] if embed_gt and not self.uses_crops else []
        return self._run_cached(entry, min(self.protocol.min_score, MIN_SAVED_SCORE), box_sets)

    def embed_boxes(self, entry: ModelEntry, box_sets: BoxSets) -> list[Results]:
        """Return a model's embeddings of each set of boxes."""
        return self._run_cached(entry, None, box_sets).embedded

    def score_queries(
        self, results: Results, trials: Sequence[Trial] = (), min_score: float | None = None
    ) -> PerQueryMetrics:
        """Score each query. `trials` and `min_score` default to the protocol's."""
        dataset, protocol = self.dataset, self.protocol
        if self.uses_crops:
            gallery = select_gallery(results, dataset)
            metrics = score_rankings(iter_rankings(gallery, dataset, rerank=protocol.rerank))
        else:
            results = results.filter_by_score(
                protocol.min_score if min_score is None else min_score
            )
            metrics = compute_query_metrics(results, dataset, trials or self.trials, protocol)
        if not metrics:
            raise InputError(f"No query of {dataset.root} has a positive in its gallery.")
        identities = np.array([dataset.queries[index].identity for index in metrics])
        return PerQueryMetrics(
            np.array(list(metrics)), identities, *np.array(list(metrics.values())).T
        )

    def _run_cached(
        self, entry: ModelEntry, min_score: float | None, box_sets: BoxSets
    ) -> InferenceOutput:
        euclidean = self.uses_crops and entry.predictor.euclidean and not self.protocol.rerank
        boxes = [np.concatenate(box_set).tobytes() for box_set in box_sets]
        key = hash_values(
            self._dataset_key, entry.fingerprint, self.uses_crops, euclidean, min_score, boxes
        )
        directory = self.output_directory / "passes"
        paths = [directory / f"{key}-{index}.npz" for index in range(1 + len(box_sets))]
        if all(path.is_file() for path in paths):
            logger.info("Reusing the output of %s.", entry.name)
            detected, *embedded = (load_results(path, self.dataset) for path in paths)
            return InferenceOutput(detected, embedded)
        if self.uses_crops:
            results = inference_on_crops(entry.predictor, self.dataset, euclidean=euclidean)
            output = InferenceOutput(results, [])
        else:
            output = inference_on_dataset(entry.predictor, self.dataset, min_score, box_sets)
        for results, path in zip((output.detected, *output.embedded), paths, strict=True):
            results.save(path)
        return output

    @cached_property
    def _dataset_key(self) -> object:
        """A value that changes with the package version, the annotations and the image files."""
        scenes = self.dataset.test
        require_frames(scenes)
        statuses = (scene.path.stat() for scene in scenes)
        files = [(status.st_size, status.st_mtime_ns) for status in statuses]
        queries = [(query.frame, query.box.tolist()) for query in self.dataset.queries]
        return __version__, hash_annotations(scenes), files, queries
