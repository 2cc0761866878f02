"""Export of a network to ONNX graphs."""

import io
import json
import warnings
from collections.abc import Callable, Mapping

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.models.base import BaseNetwork
from person_search.models.person_search_rcnn import CachedImage, PersonSearchRCNN, TwoStepRCNN
from person_search.models.weights import METADATA_KEY

FORMAT_VERSION = 1
OPSET = 18
DYNAMIC_AXES = {
    "frame": {0: "height", 1: "width"},
    **{name: {0: "people"} for name in ("boxes", "scores", "embeddings")},
    **{name: {0: "queries"} for name in ("query_boxes", "query_embeddings")},
}
METADATA_SETTINGS = {"kind", "frames", "crops", "embed_crops", "confidence_weighting"}


def export_graphs(network: BaseNetwork) -> dict[str, bytes]:
    """Return serialized graphs by file name. docs/speed.md lists their inputs and outputs."""

    def embed_crop(crop: Tensor) -> Tensor:
        embeddings: Tensor = network(crops=_to_image(crop)[None])
        return (functional.normalize(embeddings) if network.is_euclidean else embeddings)[0]

    def detect(frame: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        [output] = network([_to_image(frame)], scale=1, score_threshold=min_score, embed=False)
        return output["boxes"], output["scores"]

    def search(frame: Tensor, query_boxes: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        images = [CachedImage(_to_image(frame))]
        [output] = network(images, scale=1, score_threshold=min_score)
        [queries] = network(images, scale=1, boxes=[query_boxes])
        return output["boxes"], output["scores"], output["embeddings"], queries["embeddings"]

    def export(function: Callable[..., object], inputs: dict[str, Tensor], *outputs: str) -> bytes:
        graph = trace_graph(network, function, inputs, list(outputs), DYNAMIC_AXES)
        settings = network.config.model_dump(include=METADATA_SETTINGS)
        header = {"version": FORMAT_VERSION, "threshold": network.threshold, **settings}
        onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(header)})
        return bytes(graph.SerializeToString())

    crop = {"crop": torch.zeros(*network.config.crops, 3)}
    if not isinstance(network, PersonSearchRCNN):
        return {"model.onnx": export(embed_crop, crop, "embedding")}
    frame = {"frame": torch.zeros(96, 128, 3)}
    min_score = {"min_score": torch.tensor(0.0)}
    if isinstance(network, TwoStepRCNN):
        return {
            "model.onnx": export(detect, frame | min_score, "boxes", "scores"),
            "crop.onnx": export(embed_crop, crop, "embedding"),
        }
    inputs = frame | {"query_boxes": torch.tensor([[0.0, 0, 20, 40]])} | min_score
    outputs = "boxes", "scores", "embeddings", "query_embeddings"
    return {"model.onnx": export(search, inputs, *outputs)}


def trace_graph(
    module: nn.Module,
    function: Callable[..., object],
    inputs: dict[str, Tensor],
    output_names: list[str],
    dynamic_axes: Mapping[str, dict[int, str]],
) -> onnx.ModelProto:
    """Trace `function`, which uses the parameters of `module`, on example `inputs`."""
    wrapper = nn.ModuleDict({"network": module}).eval()
    wrapper.forward = function
    names = [*inputs, *output_names]
    file = io.BytesIO()
    # torchvision's detection operators are written for the tracing exporter. It warns that it is
    # deprecated, and about every shape check that it freezes.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            wrapper,
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]  # this exporter takes a stream
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes={name: dynamic_axes[name] for name in names if name in dynamic_axes},
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _to_image(pixels: Tensor) -> Tensor:
    """Map a graph's input (H, W, 3) in [0, 255] to the network's (3, H, W) in [0, 1]."""
    return pixels.permute(2, 0, 1) / 255
