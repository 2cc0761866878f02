"""The model card's figures on whole frames that `evaluate` does not give."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import person_search
from default_model.likely_rates import LikelyRates, Search, compute_likely_rates, make_frame
from default_model.validation import MAX_QUERY_COUNT, MIN_FRAME_GAP
from person_search.config.options import MIN_SCORE, Protocol
from person_search.data.datasets.base import group_boxes_by_identity
from person_search.evaluation.evaluator import inference_on_dataset
from person_search.evaluation.matching import get_required_iou
from person_search.evaluation.metrics import compute_metrics, compute_query_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.results import Results
from person_search.inference.predictor import Histogram
from person_search.media.image import crop_image, read_image
from person_search.structures import Query, Trial, box_iou


def known_place(data: Path, /, *, model: str | None = None, precision: str = "auto") -> None:
    """Score a test set with boxes and with tight crops as queries, and its likely matches."""
    dataset = person_search.load_dataset(data)
    loaded = person_search.load(model, precision=precision)
    predictor, _ = loaded.build_predictor([])
    trials = build_trials(dataset, Protocol())
    results = inference_on_dataset(predictor, dataset, MIN_SCORE).detected
    print(compute_metrics(results, dataset, trials, Protocol()))

    crops = [
        crop_image(read_image(dataset.test[query.frame].path), query.box).copy()
        for query in dataset.queries
    ]
    with_crops = replace(results, queries=predictor.embed_crops(crops))
    tight_map = compute_metrics(with_crops, dataset, trials, Protocol()).map
    print(f"With tight crops as queries: mAP {tight_map:.1%}")
    print(_compute_trial_rates(results, trials, loaded.threshold))


def new_place(
    sequence: Path, /, *, step: int = 1, model: str | None = None, precision: str = "auto"
) -> None:
    """Score every STEP-th frame of a MOTChallenge sequence, beside a histogram of the same boxes.

    Every true box is a query, in the frames at least 28 away. mAP is averaged over identities.
    """
    dataset = person_search.load_dataset(sequence)
    loaded = person_search.load(model, precision=precision)
    scenes = sorted(dataset.train + dataset.test, key=lambda scene: scene.name)[::step]
    queries, trials = list[Query](), list[Trial]()
    for identity, boxes in group_boxes_by_identity(scenes).items():
        for frame, box in boxes.items():
            is_far = step * abs(np.arange(len(scenes)) - frame) >= MIN_FRAME_GAP
            targets = {index: target for index, target in boxes.items() if is_far[index]}
            trials.append(Trial(len(queries), np.flatnonzero(is_far), targets, len(targets)))
            queries.append(Query(frame, box, identity))
    dataset = replace(dataset, train=[], test=scenes, queries=queries)
    detected = inference_on_dataset(loaded.build_predictor([])[0], dataset, MIN_SCORE).detected
    detected_boxes = [detected.people.boxes[detected.get_rows(i)] for i in range(len(scenes))]
    [histograms] = inference_on_dataset(Histogram(), dataset, None, [detected_boxes]).embedded
    for name, results in (("model", detected), ("histogram", histograms)):
        precisions = defaultdict(list)
        for index, metrics in compute_query_metrics(results, dataset, trials, Protocol()).items():
            precisions[queries[index].identity].append(metrics.ap)
        print(f"mAP of the {name}: {np.mean([*map(np.mean, precisions.values())]):.1%}")
    sampled_trials = trials[:: 1 + len(trials) // MAX_QUERY_COUNT]
    print(_compute_trial_rates(detected, sampled_trials, loaded.threshold))


def _compute_trial_rates(
    results: Results, trials: list[Trial], threshold: float | None
) -> LikelyRates:
    people = [results.people[results.get_rows(index)] for index in range(len(results.frames))]
    frames = [make_frame(item.embeddings) for item in people]
    searches = []
    for trial in (trial for trial in trials if trial.positives):
        positives = [
            (frames[index], box_iou(box, people[index].boxes) >= get_required_iou(box))
            for index, box in trial.targets.items()
        ]
        impostors = [frames[index] for index in np.setdiff1d(trial.gallery, list(trial.targets))]
        searches.append(Search(results.queries[trial.query], impostors, positives))
    return compute_likely_rates(searches, threshold)
