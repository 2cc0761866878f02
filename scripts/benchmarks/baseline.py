"""The baseline's jobs. They do not import the package, whose settings would speed them up."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.timing import dispatch_job, time_calls

QUERY_STRIDE = 20  # every 20th query is timed


def time_inference(checkpoint: str, device: str, *frames: str) -> tuple[list[float], Any]:
    """Return the seconds for each frame, and its detections."""
    from benchmarks.stock_seqnet import StockSeqNet

    model = StockSeqNet.load(Path(checkpoint), device)
    return time_calls(lambda frame: model(np.array(Image.open(frame).convert("RGB"))), frames)


def time_training(checkpoint: str, device: str, scenes: str) -> tuple[list[float], Any]:
    """Return the seconds for each step after the first."""
    import torch

    from benchmarks.stock_seqnet import StockSeqNet

    model = StockSeqNet.load(Path(checkpoint), device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, 3e-5, momentum=0.9, weight_decay=5e-4)

    def run_step(scene: tuple[str, list[list[float]]]) -> None:
        pixels = np.array(Image.open(scene[0]).convert("RGB"))
        boxes = torch.tensor(scene[1], device=device)
        optimizer.zero_grad()
        model.compute_loss(pixels, boxes, torch.arange(len(boxes), device=device)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 10)
        optimizer.step()

    return time_calls(run_step, json.loads(scenes))[0][1:], None


def time_reading(results: str, data: str) -> tuple[list[float], Any]:
    """Read the files that `score` reads, as a lower bound on its time."""
    from scipy.io import loadmat

    with np.load(results) as file:
        arrays = dict(file)
    for path in Path(data).rglob("*.mat"):
        loadmat(path)
    return [], len(arrays)


def time_scoring(results: str, data: str) -> tuple[list[float], Any]:
    """Return the seconds for all queries, extrapolated from a sample, and the sample's mAP."""
    from scipy.io import loadmat
    from sklearn.metrics import average_precision_score

    with np.load(results) as file:
        arrays = dict(file)
    frames = []
    for index, name in enumerate(arrays["frames"]):
        rows = (arrays["frame"] == index) & (arrays["scores"] >= 0.5)
        variables = loadmat(Path(data, "annotations", f"{name}.mat"))
        annotations = next(value for key, value in variables.items() if key[0] != "_").astype(float)
        frames.append((name, annotations, arrays["boxes"][rows], arrays["embeddings"][rows]))
    queries = [line.split() for line in Path(data, "query_info.txt").read_text().splitlines()]

    def compute_ap(index: int) -> float:
        labels, similarities, positives = [], [], 0
        for name, annotations, boxes, embeddings in frames:
            if name == f"{queries[index][5]}.jpg":
                continue
            gt_boxes = annotations[annotations[:, 0] == int(queries[index][0]), 1:]
            similarity, is_hit = embeddings @ arrays["queries"][index], np.zeros(len(boxes), bool)
            if len(gt_boxes):
                positives += 1
                rows = [row for row in np.argsort(-similarity) if _is_hit(boxes[row], *gt_boxes[0])]
                is_hit[rows[:1]] = True
            labels += list(is_hit)
            similarities += list(similarity)
        return (
            any(labels) and average_precision_score(labels, similarities) * sum(labels) / positives
        )

    seconds, precisions = time_calls(compute_ap, range(0, len(queries), QUERY_STRIDE))
    return [float(np.mean(seconds)) * len(queries)], np.mean(precisions)


def _is_hit(box: Any, x: float, y: float, width: float, height: float) -> bool:
    overlap_width = max(0, min(box[2], x + width) - max(box[0], x))
    intersection = overlap_width * max(0, min(box[3], y + height) - max(box[1], y))
    iou = intersection / ((box[2] - box[0]) * (box[3] - box[1]) + width * height - intersection)
    return bool(iou >= min(0.5, width * height / ((width + 10) * (height + 10))))


if __name__ == "__main__":
    dispatch_job(time_inference, time_training, time_reading, time_scoring)
