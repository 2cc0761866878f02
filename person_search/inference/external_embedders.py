"""Crop embedders from other libraries: ONNX graphs, torch modules and Python functions."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from PIL import Image
from pydantic import BaseModel, Field, ValidationError
from torch import nn

from person_search.config.options import NORMALIZATIONS, Normalization
from person_search.errors import InputError, check_format_version
from person_search.inference.callables import convert_output, serialize_calls
from person_search.inference.device import Runtime
from person_search.inference.onnx_graph import OnnxGraph, read_graph
from person_search.inference.predictor import CropPredictor
from person_search.media.image import resize_image
from person_search.structures import FloatArray, ImageArray, l2_normalize
from person_search.utils.logging import logger

BATCH_SIZE = 16
DEFAULT_CROP_SIZE = 256, 128  # that of torchreid, fast-reid and boxmot
MAX_CROP_SIDE = 8192
CALIBRATION_KEY = "person_search.calibration"  # a metadata property of an ONNX file
CALIBRATION_VERSION = 1
IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)


class _Preset(NamedTuple):
    mean: FloatArray | float
    std: FloatArray | float
    resampling: Image.Resampling | None  # None is OpenCV's bilinear, which does not antialias


_PRESETS: dict[str, _Preset] = {
    "torchreid": _Preset(IMAGENET_MEAN, IMAGENET_STD, Image.Resampling.BILINEAR),
    "boxmot": _Preset(IMAGENET_MEAN, IMAGENET_STD, None),
    "fast-reid": _Preset(0, 1, Image.Resampling.BICUBIC),
    "unit": _Preset(0, 255, Image.Resampling.BILINEAR),
}


class Preprocessing(NamedTuple):
    """How crops become a network's input. `crop_size` is (height, width)."""

    normalization: str
    crop_size: tuple[int, int]

    def __str__(self) -> str:
        return "{}/{}x{}".format(self.normalization, *self.crop_size)

    @classmethod
    def parse(cls, text: str) -> Preprocessing:
        """Return the settings whose `str` is `text`."""
        normalization, _, size = text.partition("/")
        height, _, width = size.partition("x")
        return cls(normalization, (int(height), int(width)))

    @classmethod
    def from_options(
        cls, name: str, normalization: str | None, crop_size: Sequence[int] | None
    ) -> Preprocessing:
        """Validate the options for the embedder called `name`."""
        if normalization is None or normalization not in NORMALIZATIONS:
            cause = "needs `normalization`"
            if normalization is not None:
                cause = f"cannot use `normalization={normalization!r}`"
            raise InputError(
                f"{name} {cause}. Choose torchreid or boxmot (ImageNet's mean and standard "
                "deviation), fast-reid (RGB from 0 to 255) or unit (RGB from 0 to 1)."
            )
        if crop_size is None:
            crop_size = DEFAULT_CROP_SIZE
            logger.info("%s gets crops of %d x %d. `crop_size` changes that.", name, *crop_size)
        if len(crop_size) != 2 or not all(1 <= side <= MAX_CROP_SIDE for side in crop_size):
            raise InputError(
                f"Expected `crop_size` to be a height and a width from 1 to {MAX_CROP_SIDE}, got "
                f"{crop_size}."
            )
        return cls(normalization, (int(crop_size[0]), int(crop_size[1])))

    def create_batch(self, crops: Sequence[ImageArray]) -> FloatArray:
        """Return `crops` resized and normalized, as float32 (N, 3, H, W)."""
        mean, std, resampling = _PRESETS[self.normalization]
        resized = [
            resize_image(crop, *self.crop_size, average=False)
            if resampling is None
            else np.asarray(Image.fromarray(crop).resize(self.crop_size[::-1], resampling))
            for crop in crops
        ]
        batch = (np.array(resized, np.float32) - mean) / std
        return np.ascontiguousarray(batch.transpose(0, 3, 1, 2))


class Calibration(BaseModel, frozen=True):
    """What `calibrate` stores in an ONNX embedder."""

    version: int = CALIBRATION_VERSION
    normalization: Normalization
    crop_size: tuple[int, int]
    threshold: float = Field(allow_inf_nan=False)
    impostor_mean: float = Field(ge=0, lt=1)


class ExternalEmbedder(CropPredictor):
    """Embeds crops with `function`, which maps a list of RGB arrays to vectors (N, D)."""

    def __init__(self, function: Callable[[list[ImageArray]], Any]) -> None:
        self._function = function

    @cached_property
    def dim(self) -> int:
        crop = np.random.default_rng(0).integers(256, size=(*DEFAULT_CROP_SIZE, 3), dtype=np.uint8)
        return int(self._embed_batch([crop]).shape[1])

    def embed_crops(self, crops: Sequence[ImageArray]) -> FloatArray:
        if not len(crops):
            return np.zeros((0, self.dim), np.float32)
        batches = batched(crops, BATCH_SIZE, strict=False)
        return np.concatenate([self._embed_batch(batch) for batch in batches])

    def _embed_batch(self, crops: Sequence[ImageArray]) -> FloatArray:
        # Copies, because a crop is a view of a frame that is read again.
        output = self._function([crop.copy() for crop in crops])
        vectors = convert_output(output, "the embedder's output")
        if vectors.shape[2:] == (1, 1):  # a pooled feature map
            vectors = vectors[:, :, 0, 0]
        if vectors.ndim != 2 or len(vectors) != len(crops) or not vectors.size:
            raise InputError(
                f"Expected the embedder's output to have shape ({len(crops)}, D), one vector for "
                f"each crop, got {vectors.shape}. Pass a detector as `detector`."
            )
        if not np.isfinite(vectors).all():
            raise InputError("The embedder's output contains NaN or infinity.")
        return l2_normalize(vectors)


class OnnxEmbedder(ExternalEmbedder):
    """An ONNX graph from a batch of crops to vectors. The options default to its calibration's."""

    def __init__(
        self, path: Path, normalization: str | None, crop_size: Sequence[int] | None
    ) -> None:
        self.graph = graph = OnnxGraph(path)
        if is_detector_graph(graph):
            raise InputError(f"{path} is a detector. Pass it as `detector`, not as `model`.")
        self.calibration = calibration = read_calibration(graph)
        if calibration:
            normalization = normalization or calibration.normalization
            crop_size = crop_size or calibration.crop_size
        self.preprocessing = preprocessing = Preprocessing.from_options(
            str(path), normalization, crop_size or graph.image_size
        )
        if graph.image_size not in (None, preprocessing.crop_size):
            raise InputError(f"{path} takes crops of {graph.image_size}. Leave out `crop_size`.")
        if calibration and preprocessing != (calibration.normalization, calibration.crop_size):
            raise InputError(
                f"{path} was calibrated with `normalization={calibration.normalization!r}` and "
                f"crops of {calibration.crop_size}. Leave out `normalization` and `crop_size`."
            )
        super().__init__(lambda crops: graph(preprocessing.create_batch(crops)))
        _ = self.dim  # rejects a graph whose output is not a vector, before any footage is read

    def serialize_calibrated(self, threshold: float, impostor_mean: float) -> bytes:
        """Return the graph, with a `Calibration` in its metadata."""
        calibration = Calibration(
            **self.preprocessing._asdict(), threshold=threshold, impostor_mean=impostor_mean
        )
        model = onnx.load_from_string(read_graph(self.graph.path))
        metadata = self.graph.metadata | {CALIBRATION_KEY: calibration.model_dump_json()}
        onnx.helper.set_model_props(model, dict(sorted(metadata.items())))
        return bytes(model.SerializeToString())


def build_callable_embedder(
    function: Callable[[Any], Any], preprocessing: Preprocessing | None, runtime: Runtime
) -> ExternalEmbedder:
    """Wrap a function of a tensor (N, 3, H, W) or, with no `preprocessing`, of RGB arrays."""
    device = torch.device("cpu")
    if isinstance(function, nn.Module):
        device = runtime.device
        function.eval().to(device)

    def embed_tensor(crops: list[ImageArray]) -> Any:
        assert preprocessing
        with runtime.autocast():
            return function(torch.from_numpy(preprocessing.create_batch(crops)).to(device))

    return ExternalEmbedder(serialize_calls(embed_tensor if preprocessing else function))


def is_detector_graph(graph: OnnxGraph) -> bool:
    """Return whether `graph` has the class names that Ultralytics' exporters write."""
    return "names" in graph.metadata


def read_calibration(graph: OnnxGraph) -> Calibration | None:
    """Return the calibration in the metadata of `graph`, if it has one."""
    if CALIBRATION_KEY not in graph.metadata:
        return None
    try:
        version = _Versioned.model_validate_json(graph.metadata[CALIBRATION_KEY]).version
        check_format_version(graph.path, version, CALIBRATION_VERSION)
        return Calibration.model_validate_json(graph.metadata[CALIBRATION_KEY])
    except ValidationError as error:
        raise InputError(
            f"The calibration in {graph.path} is corrupt. Calibrate the original file again."
        ) from error


class _Versioned(BaseModel):
    version: int
