"""Benchmark jobs that run this package."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import person_search
from benchmarks.baseline import QUERY_STRIDE
from benchmarks.timing import dispatch_job, time_calls
from person_search.data.datasets.registry import load_dataset
from person_search.evaluation.metrics import compute_search_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.results import load_results
from person_search.media.image import read_image

REPEATS = 3
WARMUP_FRAMES = 8


def time_inference(
    weights: str, device: str, precision: str, *frames: str
) -> tuple[list[float], Any]:
    """Return the mean seconds per frame, the selected precision and the detections."""
    model = person_search.load(weights, device=device, precision=precision)
    if device != "cpu":
        model.find(frames[:WARMUP_FRAMES])  # a GPU loads each kernel on first use
    [seconds], [detections] = time_calls(model.find, [frames])
    arrays = [(people.boxes, people.scores, people.embeddings) for people in detections]
    return [seconds / len(frames)], (model.precision, arrays)


def time_evaluation(
    weights: str, device: str, precision: str, data: str
) -> tuple[list[float], Any]:
    model = person_search.load(weights, device=device, precision=precision)
    seconds, [metrics] = time_calls(model.evaluate, [data])
    return seconds, (model.precision, metrics.map, metrics.recall)


def time_training(
    weights: str, device: str, scenes: str, recompute: str
) -> tuple[list[float], Any]:
    """Return the seconds for each step after the first."""
    from benchmarks.stock_seqnet import IDENTITY_COUNT
    from person_search.config.loader import load_recipe
    from person_search.data.build import BatchElement, collate_micro_batches
    from person_search.data.train_datasets import convert_to_tensors
    from person_search.data.transforms import Sample
    from person_search.engine.fine_tuning import initialize_weights
    from person_search.engine.trainer import Trainer
    from person_search.inference.device import Runtime

    overrides = {"batch": 1, "full_batch": 1, "recompute": recompute}
    recipe = load_recipe("seqnet-prw", {"train": overrides})
    trainer = Trainer(recipe, [0] * IDENTITY_COUNT, Runtime.from_options(device))
    initialize_weights(trainer.network, weights)

    def run_step(scene: tuple[str, list[list[float]]]) -> None:
        assert recipe.model.kind == "joint"
        pixels, boxes = read_image(scene[0]), np.array(scene[1], np.float32)
        sample = Sample(pixels, boxes, np.arange(len(boxes)))
        sample = sample.resize(*recipe.model.frames.get_input_size(*pixels.shape[:2]))
        trainer.run_step(collate_micro_batches([BatchElement(convert_to_tensors(sample))], 1))

    return time_calls(run_step, json.loads(scenes))[0][1:], None


def time_scoring(results: str, data: str) -> tuple[list[float], Any]:
    """Return the seconds for all queries, and the mAP of those that the baseline scores."""
    dataset, protocol = load_dataset(data), person_search.Protocol()
    detections = load_results(Path(results), dataset)

    def compute_map(stride: int) -> float:
        trials = build_trials(dataset, protocol)[::stride]
        return compute_search_metrics(
            detections.filter_by_score(protocol.min_score), dataset, trials, protocol
        ).map

    return time_calls(compute_map, [1] * REPEATS)[0], compute_map(QUERY_STRIDE)


def list_training_scenes(data: str, count: str) -> tuple[list[float], Any]:
    scenes = [scene for scene in load_dataset(data).train if len(scene.boxes)]
    return [], [(str(scene.path), scene.boxes) for scene in scenes[: int(count)]]


if __name__ == "__main__":
    dispatch_job(time_inference, time_evaluation, time_training, time_scoring, list_training_scenes)
