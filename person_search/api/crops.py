"""Evaluation of a model on crops, with optional images of the rankings."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from person_search.config.options import Protocol
from person_search.data.datasets.base import PersonSearchDataset
from person_search.evaluation.evaluator import inference_on_crops
from person_search.evaluation.metrics import SearchMetrics, aggregate_metrics
from person_search.evaluation.reid_metrics import (
    Ranking,
    check_crop_protocol,
    iter_rankings,
    score_rankings,
)
from person_search.evaluation.results import Results
from person_search.inference.protocols import Predictor
from person_search.media.image import write_report_image
from person_search.utils.file_io import check_output
from person_search.utils.logging import track_progress
from person_search.visualization.drawing import draw_query_ranking

TOP_K = 10


def evaluate_crops(
    predictor: Predictor,
    dataset: PersonSearchDataset,
    protocol: Protocol,
    save_results: str | Path | None,
    rankings: str | Path | None,
) -> SearchMetrics:
    """Return mAP and CMC on crops. The output arguments are those of `Model.evaluate`."""
    check_crop_protocol(dataset, protocol)
    image_paths = [
        Path(rankings, f"query-{index:04}-{dataset.test[query.frame].path.stem}.jpg")
        for index, query in enumerate(dataset.queries)
        if rankings
    ]
    for path in image_paths:
        check_output(path)
    euclidean = predictor.euclidean and not protocol.rerank
    results = inference_on_crops(predictor, dataset, euclidean=euclidean)
    if save_results:
        results.save(Path(save_results))
    ranked = iter_rankings(results, dataset, rerank=protocol.rerank)
    if image_paths:
        ranked = _save_ranking_images(ranked, image_paths, results, dataset)
    return aggregate_metrics(score_rankings(ranked).values(), len(dataset.queries))


def _save_ranking_images(
    rankings: Iterator[Ranking], paths: list[Path], results: Results, dataset: PersonSearchDataset
) -> Iterator[Ranking]:
    """Yield `rankings` unchanged, saving an image of each query's top matches on the way."""
    for index, ranking in enumerate(track_progress(rankings, "Ranking images", len(paths))):
        rows = np.argsort(-ranking.similarities, kind="stable")[:TOP_K]
        rows = rows[ranking.similarities[rows] > -np.inf]
        image = draw_query_ranking(dataset, index, results, rows, ranking.is_positive[rows])
        write_report_image(paths[index], image)
        yield ranking
