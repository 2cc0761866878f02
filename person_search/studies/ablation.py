"""Training and scoring the variants of an ablation at an equal budget."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from person_search.config.options import MIN_SCORE
from person_search.config.schema import CropModelConfig, ModelConfig, Recipe
from person_search.data.datasets.base import (
    PersonSearchDataset,
    group_boxes_by_identity,
    hash_annotations,
)
from person_search.engine.checkpoint import RunDirectory
from person_search.engine.train_loop import TrainLoop
from person_search.evaluation.evaluator import MIN_SAVED_SCORE
from person_search.inference.device import Runtime
from person_search.inference.optimize import optimize_for_inference
from person_search.inference.predictor import (
    Detector,
    JointDetector,
    JointPredictor,
    TwoStepPredictor,
    build_predictor,
)
from person_search.media.image import read_image
from person_search.models.weights import load_weights, read_provenance, resolve_weights_path
from person_search.structures import UNLABELLED, Scene, box_intersection, box_iou
from person_search.studies.bootstrap import estimate_gain, estimate_mean
from person_search.studies.runner import EvaluationRunner, ModelEntry, PerQueryMetrics, hash_values
from person_search.studies.variants import SeparateTraining, Variant
from person_search.utils.file_io import hash_file
from person_search.utils.logging import logger
from person_search.utils.parallel import map_in_threads
from person_search.visualization.plots import plot_intervals
from person_search.visualization.reports import Study

FOREGROUND_IOU = 0.5
BACKGROUND_IOU = 0.3
FALSE_POSITIVES_PER_FRAME = 1
METHOD = (
    "Values are means over {seed_count} seeds, each trained for {budget}. A gain is over the "
    "variant in the 'after' column, on the same queries and seeds. Intervals are 95% bootstrap "
    "intervals from 2,000 resamples of identities and seeds."
)

type LearningCurve = list[tuple[int, float]]  # step and mAP


class TrainedModel(NamedTuple):
    entry: ModelEntry
    steps: int


@dataclass(frozen=True)
class VariantTrainer:
    """Trains variants in run directories named by a hash of their inputs.

    Ablations therefore share identical runs, and an interrupted one resumes.
    """

    dataset: PersonSearchDataset
    output_directory: Path
    runtime: Runtime
    max_seconds: float | None

    def train_variant(self, variant: Variant, seed_offset: int) -> Iterator[TrainedModel]:
        """Yield the variant's model at each snapshot, and then the final one."""
        recipe = variant.train_recipe
        recipe = _replace_train_config(recipe, seed=recipe.train.seed + seed_offset)
        if variant.separate:
            yield self._train_separately(variant.name, recipe, variant.separate)
            return
        run_directory = self._train_run(recipe, self.dataset, self.max_seconds)
        for path in (*RunDirectory(run_directory).list_snapshots(), run_directory):
            yield self._load_model(variant.name, path, variant.test_recipe.model)

    def _train_separately(
        self, name: str, recipe: Recipe, config: SeparateTraining
    ) -> TrainedModel:
        """Train a detector and then an embedder, each on half of the budget."""
        recipe = _replace_train_config(recipe, steps=max(1, recipe.train.steps // 2))
        max_seconds = self.max_seconds and self.max_seconds / 2
        run_directory = self._train_run(recipe, _remove_identities(self.dataset), max_seconds)
        detection = self._load_model("detector", run_directory)
        assert isinstance(detection.entry.predictor, JointPredictor)
        detector = JointDetector(detection.entry.predictor)
        dataset = build_embedder_dataset(self.dataset, detector, config)
        run_directory = self._train_run(_make_crop_recipe(recipe), dataset, max_seconds)
        embedding = self._load_model("embedder", run_directory)
        predictor = TwoStepPredictor(detector, embedding.entry.predictor)
        fingerprint = f"{embedding.entry.fingerprint} behind {detection.entry.fingerprint}"
        return TrainedModel(
            ModelEntry(name, predictor, fingerprint), detection.steps + embedding.steps
        )

    def _train_run(
        self, recipe: Recipe, dataset: PersonSearchDataset, max_seconds: float | None
    ) -> Path:
        key = hash_values(recipe.model_dump_json(), hash_annotations(dataset.train), max_seconds)
        run_directory = self.output_directory / "runs" / key
        # Without test scenes no match threshold is calibrated, and no metric here depends on one.
        TrainLoop(recipe, replace(dataset, test=[]), run_directory, self.runtime).run(max_seconds)
        return run_directory

    def _load_model(self, name: str, path: Path, config: ModelConfig | None = None) -> TrainedModel:
        weights_path = resolve_weights_path(path)
        network, weights_hash = load_weights(path, config).network, hash_file(weights_path)
        runtime = optimize_for_inference(network, self.runtime, weights_hash)
        fingerprint = f"{weights_hash} {runtime} {network.config.model_dump_json()}"
        entry = ModelEntry(name, build_predictor(network, runtime), fingerprint)
        return TrainedModel(entry, read_provenance(weights_path)["steps"])


def run_ablation(
    title: str,
    variants: Sequence[Variant],
    trainer: VariantTrainer,
    runners: dict[str, EvaluationRunner],
    seed_count: int,
) -> Study:
    """Train each variant `seed_count` times and score it on each of the `runners`' test sets.

    Learning curves are scored on the first runner, which is that of the training dataset.
    """
    metrics: dict[tuple[str, str], list[PerQueryMetrics]] = defaultdict(list)
    curves: dict[str, list[LearningCurve]] = defaultdict(list)
    first_runner = next(iter(runners.values()))
    for seed in range(seed_count):  # the outer loop, so that varying load affects variants equally
        for variant in variants:
            logger.info("Seed %d of %d: %s.", seed + 1, seed_count, variant.name)
            curves[variant.name].append(curve := [])
            for entry, steps in trainer.train_variant(variant, seed):
                curve.append((steps, float(_score_model(first_runner, entry).ap.mean())))
            for name, runner in runners.items():
                metrics[name, variant.name].append(_score_model(runner, entry))
    rows = [
        {
            "test_set": name,
            "variant": variant.name,
            "after": variant.after,
            "steps": round(fmean(curve[-1][0] for curve in curves[variant.name])),
            **summarize_seeds(metrics[name, variant.name], metrics[name, variant.after]),
        }
        for name in runners
        for variant in variants
    ]
    max_seconds = trainer.max_seconds
    budget = f"{max_seconds / 60:g} minutes" if max_seconds else "its recipe's steps"
    plotted_curves = {name: seeds for name, seeds in curves.items() if len(seeds[0]) > 1}
    method = METHOD.format(seed_count=seed_count, budget=budget)
    return Study(title, method, rows, _plot_ablation(rows, plotted_curves))


def summarize_seeds(
    metrics: Sequence[PerQueryMetrics], baseline: Sequence[PerQueryMetrics]
) -> dict[str, Any]:
    """Return a variant's table cells from its `metrics` and its `baseline`'s, one item per seed."""
    ap = np.array([seed.ap for seed in metrics])
    gain = ap - np.array([seed.ap for seed in baseline])
    identities = metrics[0].identities
    return {
        **estimate_mean("map", ap, identities),
        **estimate_gain("map_gain", gain, identities, is_same_model=metrics is baseline),
        "seed_spread": float(ap.mean(1).std(ddof=1)) if len(metrics) > 1 else None,
        "top1": fmean((seed.rank == 1).mean() for seed in metrics),
    }


def build_embedder_dataset(
    dataset: PersonSearchDataset, detector: Detector, config: SeparateTraining
) -> PersonSearchDataset:
    """Return `dataset` with the training boxes and extra classes that `config` selects."""
    background_id = 1 + max(group_boxes_by_identity(dataset.train + dataset.test), default=0)

    def relabel_scene(scene: Scene) -> Scene:
        boxes, identities = scene.boxes, scene.identities
        if config.unlabelled:
            identities = np.where(identities == UNLABELLED, background_id + 1, identities)
        if config.boxes == "annotated" and not config.background:
            return replace(scene, identities=identities)
        detections, scores = detector.detect(read_image(scene.path), scene.path, MIN_SAVED_SCORE)
        iou = box_iou(detections[:, None], boxes)
        if config.boxes == "detected" and len(detections):
            # A missed person keeps the ground-truth box, so that all variants have the same people.
            confident_iou = iou * (scores >= MIN_SCORE)[:, None]
            is_detected = confident_iou.max(0) >= FOREGROUND_IOU
            boxes = np.where(is_detected[:, None], detections[confident_iou.argmax(0)], boxes)
        is_background = iou.max(1, initial=0) < BACKGROUND_IOU
        is_background &= ~box_intersection(detections[:, None], scene.ignore_boxes).any(1)
        negatives = detections[is_background][
            : FALSE_POSITIVES_PER_FRAME if config.background else 0
        ]
        labels = np.concatenate([identities, np.full(len(negatives), background_id)])
        return replace(scene, boxes=np.concatenate([boxes, negatives]), identities=labels)

    return replace(dataset, train=list(map_in_threads(relabel_scene, dataset.train)))


def _replace_train_config(recipe: Recipe, **changes: int) -> Recipe:
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=changes)})


def _remove_identities(dataset: PersonSearchDataset) -> PersonSearchDataset:
    train = [
        replace(scene, identities=np.full_like(scene.identities, UNLABELLED))
        for scene in dataset.train
    ]
    return replace(dataset, train=train, test=[], queries=[])


def _make_crop_recipe(recipe: Recipe) -> Recipe:
    """Return a joint recipe's backbone and embedder as a crop recipe, at its crop stage's batch."""
    parts = {name: getattr(recipe.model, name) for name in ("crops", "backbone", "embedder")}
    train, crops_per_image = recipe.train, recipe.data.crops_per_picture
    recipe = _replace_train_config(
        recipe,
        batch=train.batch * crops_per_image,
        full_batch=(train.full_batch or train.batch) * crops_per_image,
    )
    return Recipe(model=CropModelConfig(kind="crop", **parts), data=recipe.data, train=recipe.train)


def _score_model(runner: EvaluationRunner, entry: ModelEntry) -> PerQueryMetrics:
    return runner.score_queries(runner.run_inference(entry, embed_gt=False).detected)


def _plot_ablation(rows: list[dict[str, Any]], curves: dict[str, list[LearningCurve]]) -> Figure:
    labels = [row["variant"] for row in rows]
    if len({row["test_set"] for row in rows}) > 1:
        labels = [f"{row['test_set']}: {row['variant']}" for row in rows]
    x_labels = {"map": "mAP (%)", "map_gain": "gain in mAP over the variant it changes"}
    figure, extra_panels = plot_intervals(labels, rows, x_labels, extra_panel=bool(curves))
    for panel in extra_panels:
        for index, (name, seed_curves) in enumerate(curves.items()):
            for seed, curve in enumerate(seed_curves):
                steps, mean_ap = np.array(curve).T
                label = None if seed else name
                panel.plot(steps, 100 * mean_ap, ".-", color=f"C{index}", label=label)
        panel.set(xlabel="step", ylabel="mAP (%)")
        panel.legend(loc="best")
    return figure
