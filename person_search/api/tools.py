"""`convert`, `export`, `score`, `inspect` and `demo`.

Modules that import torch are imported where they are used, because `score` and the inspection of
a dataset run without it.
"""

from collections.abc import Iterable
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from person_search import __version__
from person_search.config.options import DEMO_DIRECTORY, SHIPPED_MODEL_NAMES, Protocol
from person_search.data.datasets.parsing import find_normalized_boxes
from person_search.data.datasets.registry import load_dataset
from person_search.data.datasets.synthetic import generate_scenes
from person_search.data.statistics import describe_dataset, describe_protocol_file
from person_search.errors import InputError, check_types
from person_search.evaluation.metrics import SearchMetrics, compute_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.reid_metrics import check_crop_protocol, compute_reid_metrics
from person_search.evaluation.results import load_results
from person_search.structures import FloatArray, box_iou
from person_search.utils.file_io import (
    atomic_write,
    check_output,
    hash_file,
    is_index,
    is_onnx_file,
)
from person_search.utils.logging import format_box, logger

if TYPE_CHECKING:
    from person_search.api.model import Model
    from person_search.api.results import Detections, Matches

MODEL_SUFFIXES = {".safetensors", ".pt", ".pth"}
CONVERTED_KEY = "converted_from"  # in the provenance of converted weights
FORMER_EXAMPLE_HASHES = {"a60f82e48df627ec"}  # of the search.py that earlier releases exported
ONNX_SIGNATURE = "person_search\x12"  # an export's metadata key, and the protobuf tag of its value
DEMO_FRAME_COUNT = 30  # frames in which the demo looks for a query
DEMO_FULL_HEIGHT = 150  # pixels; a taller person is no easier to re-identify
DEMO_FULL_ASPECT_RATIO = 2  # the smallest height / width of a fully visible person


@check_types
def convert(checkpoint: str | Path, out: str | Path) -> Path:
    """Convert a checkpoint of the published SeqNet code to a weights file.

    Args:
        checkpoint: The .pth file. Only its tensors are read.
        out: The weights file to write. Only an earlier conversion is replaced.

    Returns:
        `out`, as a path.
    """
    from person_search.models.convert_seqnet import read_seqnet
    from person_search.models.weights import save_weights

    checkpoint, out = Path(checkpoint), Path(out)
    check_output(out, f'\\"{CONVERTED_KEY}\\"', inputs=[checkpoint])  # JSON inside a JSON header
    provenance = {"person_search": __version__, CONVERTED_KEY: checkpoint.name}
    save_weights(out, read_seqnet(checkpoint), provenance)
    return out


@check_types
def export(model: str | Path, out: str | Path) -> Path:
    """Export a model to ONNX.

    A model that detects people also gets search.py, an example that needs only onnxruntime, NumPy
    and OpenCV. If it embeds crops in a second step, that step is in crop.onnx.

    Args:
        model: A model's name, a weights file or a run directory.
        out: The output directory. Only the files of an earlier export are replaced.

    Returns:
        The path of model.onnx.
    """
    from person_search.inference.onnx_export import export_graphs
    from person_search.models.weights import load_weights

    network, graph_path = load_weights(model).network, Path(out, "model.onnx")
    check_output(graph_path, ONNX_SIGNATURE)
    contents = {}
    if network.config.kind == "joint":
        script_path = Path(out, "search.py")
        example = files("person_search.api.examples").joinpath("search.py").read_bytes()
        is_unedited = script_path.is_file() and (
            script_path.read_bytes() == example or hash_file(script_path) in FORMER_EXAMPLE_HASHES
        )
        if not is_unedited:
            check_output(script_path, signature=())  # the user may have edited an earlier copy
        contents[script_path.name] = example
    for name, graph in export_graphs(network).items():
        check_output(Path(out, name), ONNX_SIGNATURE)
        contents[name] = graph
    for name, content in contents.items():
        with atomic_write(Path(out, name)) as file:
            file.write(content)
    return graph_path


@check_types
def score(results: str | Path, data: str | Path, protocol: Protocol | None = None) -> SearchMetrics:
    """Score any program's detections and embeddings against a dataset's annotations.

    Args:
        results: A results file (.npz).
        data: The dataset's path. Its images are not needed.
        protocol: The evaluation protocol.

    Returns:
        `Metrics` on whole frames, or `SearchMetrics` on crops.
    """
    path, protocol, dataset = Path(results), protocol or Protocol(), load_dataset(data)
    if dataset.is_crop_dataset or protocol.crops:
        check_crop_protocol(dataset, protocol)
        return compute_reid_metrics(load_results(path, dataset), dataset, protocol)
    trials = build_trials(dataset, protocol)
    detections = load_results(path, dataset)
    if error := next(find_normalized_boxes(path, detections.people.boxes), None):
        raise InputError(error)
    return compute_metrics(detections, dataset, trials, protocol)


@check_types
def inspect(path: str | Path) -> dict[str, Any]:
    """Describe a dataset, a model or an index.

    Args:
        path: A dataset, a CUHK-SYSU protocol file, a model's name, a weights file, a run directory,
            an ONNX file or an index.

    Returns:
        Its properties, with a list of messages under "problems".

    Raises:
        InputError: If `path` cannot be read at all.
    """
    path = Path(path)
    if is_index(path):
        from person_search.api.indexing import describe_index

        return describe_index(path)
    if is_onnx_file(path):
        return _describe_graph(path)
    is_run = (path / "run.json").is_file() or (path / "model.safetensors").is_file()
    is_model_name = str(path) in SHIPPED_MODEL_NAMES and not path.exists()
    if is_run or is_model_name or path.suffix in MODEL_SUFFIXES:
        return _describe_model(path)
    if path.suffix == ".mat":
        return describe_protocol_file(path)
    return describe_dataset(load_dataset(path, strict=False))


@check_types
def demo(
    footage: str | Path | None = None, out: str | Path = DEMO_DIRECTORY, model: Model | None = None
) -> Matches:
    """Select a clearly visible person, search for them, and write `out`/matches.html.

    Args:
        footage: A directory or a video. By default, synthetic scenes are generated and searched.
        out: The output directory.
        model: The model. By default, the one that ships with the package.

    Returns:
        The search results.
    """
    from person_search.api.loading import load
    from person_search.api.results import REPORT_SIGNATURES
    from person_search.media.frame_source import find_sources, is_media

    page_path, note = Path(out, "matches.html"), ""
    check_output(page_path, REPORT_SIGNATURES["html"])
    if footage is None:
        footage = Path(out, "generated", "images", "test")
        note = "These scenes are generated: the people are drawings."
        if not footage.exists():
            generate_scenes(footage.parents[1], frames=60, people=30)
        logger.info("%s Pass a directory or a video to search your own footage.", note)
    names = [
        file.name for file in find_sources(footage) if file.paths[0].exists() and is_media(file)
    ]
    model = model or load()
    query, box = _select_demo_query(islice(model.detect(footage), DEMO_FRAME_COUNT), footage)
    logger.info("Searching for the person at %s in %s.", format_box(box), query.source)
    # The query's image would only match itself, but its video has the person in other frames.
    gallery = [name for name in names if name != query.source or query.time is not None]
    matches = model.search(query.source, gallery or footage, box=box.tolist(), time=query.time)
    matches.save(page_path, note)
    logger.info("Wrote %s.", page_path)
    return matches


def _describe_model(path: Path) -> dict[str, Any]:
    from person_search.models.weights import load_weights

    weights = load_weights(path)
    network, config = weights.network, weights.network.config
    problems = []
    if not weights.provenance.get("finished", True):
        problems.append("Training is not finished. Run the same `train` command to resume it.")
    return {
        "kind": "model",
        "fingerprint": weights.compute_fingerprint(),
        "backbone": config.backbone.name,
        "embedder": config.embedder.kind,
        "dimensions": network.embedder.dim,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        **({"frames": config.frames.model_dump()} if config.kind == "joint" else {}),
        "crops": list(config.crops),
        "threshold": network.threshold,
        "trained": {key: value for key, value in weights.provenance.items() if key != "recipe"},
        "problems": problems,
    }


def _describe_graph(path: Path) -> dict[str, Any]:
    from person_search.inference.external_embedders import is_detector_graph, read_calibration
    from person_search.inference.onnx_graph import OnnxGraph

    graph = OnnxGraph(path)
    calibration = read_calibration(graph)
    return {
        "kind": "detector" if is_detector_graph(graph) else "embedder",
        "fingerprint": graph.fingerprint,
        "batch_size": graph.batch_size,
        "image_size": graph.image_size and list(graph.image_size),
        "precision": graph.precision,
        **(calibration.model_dump(mode="json", exclude={"version"}) if calibration else {}),
        "problems": [],
    }


def _select_demo_query(
    detections: Iterable[Detections], footage: str | Path
) -> tuple[Detections, FloatArray]:
    """Return the frame and box of a large, unoccluded person who has a match in another frame."""
    if not (frames := [frame for frame in detections if len(frame.people)]):
        raise InputError(
            f"Found nobody in the first {DEMO_FRAME_COUNT} frames of {footage}. Pass footage with "
            "people in it, or run `search` with a `box`."
        )
    candidates = []
    for frame in frames:
        boxes, embeddings = frame.people.boxes, frame.people.embeddings
        widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
        max_iou = (box_iou(boxes[:, None], boxes) - np.eye(len(boxes))).max(1)
        quality = frame.people.scores * (1 - max_iou) ** 2
        quality *= (heights / DEMO_FULL_HEIGHT).clip(max=1)
        quality *= (heights / widths / DEMO_FULL_ASPECT_RATIO).clip(max=1)
        if others := [other.people.embeddings for other in frames if other is not frame]:
            quality *= (embeddings @ np.concatenate(others).T).max(1)
        candidates.append((quality.max(), frame, boxes[quality.argmax()]))
    return max(candidates, key=lambda candidate: candidate[0])[1:]
