"""Loading a `Model` from the names of its weights and its detector."""

import os
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from person_search.api.model import Model, ModelInfo
from person_search.config.options import DEFAULT_MODEL_NAME
from person_search.config.schema import MIN_PERSON_HEIGHT
from person_search.data.datasets.registry import load_dataset
from person_search.errors import InputError, check_types, format_suggestion
from person_search.inference.callables import (
    CALLABLE_PREFIX,
    CallableDetector,
    fingerprint_callable,
    get_callable_name,
)
from person_search.inference.detectors import (
    CocoResults,
    GroundTruth,
    HogDetector,
    HubDetector,
    MotDetections,
)
from person_search.inference.device import AUTOCAST_DTYPES, Runtime
from person_search.inference.external_embedders import (
    OnnxEmbedder,
    Preprocessing,
    build_callable_embedder,
)
from person_search.inference.optimize import optimize_for_inference
from person_search.inference.predictor import (
    Detector,
    Histogram,
    JointDetector,
    JointPredictor,
    build_predictor,
)
from person_search.inference.protocols import Predictor
from person_search.inference.torchvision_detector import (
    DETECTION_MODEL_TYPES,
    TORCHVISION_PREFIX,
    TorchvisionDetector,
    load_torchvision_detector,
)
from person_search.inference.yolo import YoloDetector
from person_search.models.base import BaseNetwork
from person_search.models.weights import (
    DEFAULT_WEIGHTS_PATH,
    INT8_VALIDATED,
    load_weights,
    resolve_weights_path,
)
from person_search.retrieval.index import DETECTOR_STEM, ONNX_MODEL_NAME, Index
from person_search.utils.file_io import is_index, is_onnx_file

ModelSource = str | Path | Callable[..., Any]

HISTOGRAM = "histogram"
NAMED_DETECTORS = {"hog": HogDetector, "ground-truth": GroundTruth, "mot-public": MotDetections}
FILE_SUFFIXES = ".json", ".txt", ".safetensors", ".onnx", ".pt", ".pth"
# Earlier default weights. The default model serves their indexes with each index's own copy.
FORMER_DEFAULT_FINGERPRINTS = {"8d813cb08cfeb53e"}


@check_types
def load(
    model: ModelSource | None = None,
    *,
    detector: ModelSource | None = None,
    device: str = "auto",
    precision: str = "auto",
    weighting: bool | None = None,
    min_height: int | None = None,
    normalization: str | None = None,
    crop_size: Sequence[int] | None = None,
) -> Model:
    """Load a model for detection, search and evaluation.

    Args:
        model: A model's name, a weights file, a run directory, an index, "histogram", or another
            library's embedder: an ONNX file, a module or a function from crops to vectors.
        detector: A detector to use instead of the model's own: a joint model, a YOLO ONNX file,
            "torchvision/NAME[:FILE]", a hub detector, a detections file, a dataset directory,
            "hog", "mot-public", "ground-truth", a torchvision detection module, or a function from
            an RGB array (H, W, 3) to boxes (N, 4) and scores (N,).
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "fp32", "bf16", "fp16" or "int8".
        weighting: Whether to multiply gallery similarities by detection scores. By default the
            model's recipe decides.
        min_height: The height in pixels of the shortest people to detect. A larger value is
            faster on large frames. The default is that of the index or the detector's recipe.
        normalization: The input that another library's embedder expects: "torchreid", "boxmot",
            "fast-reid" or "unit". Without it, a function gets a list of RGB arrays.
        crop_size: The height and width of that input, if the embedder does not fix them.

    Returns:
        The model, optimized for inference.
    """
    result = build_model(
        model,
        detector=detector,
        device=device,
        precision=precision,
        weighting=weighting,
        min_height=min_height,
        normalization=normalization,
        crop_size=crop_size,
    )
    check_min_height(min_height, [result])
    return result


def check_min_height(min_height: int | None, models: Iterable[Model]) -> None:
    """Raise `InputError` if `min_height` is given, and none of `models` uses it."""
    if min_height and not any(model.min_height for model in models):
        raise InputError(
            f"`min_height={min_height}` needs a joint model as the detector. Leave it out, or pass "
            "`detector=default`."
        )


def is_external_embedder(model: object) -> bool:
    """Return whether `model` is of a kind that takes `normalization` and `crop_size`."""
    if isinstance(model, str | os.PathLike):
        return is_onnx_file(Path(model))
    return callable(model) and not isinstance(model, BaseNetwork)


@check_types
def build_model(
    model: ModelSource | None,
    *,
    detector: ModelSource | None = None,
    device: str = "auto",
    precision: str = "auto",
    weighting: bool | None = None,
    min_height: int | None = None,
    normalization: str | None = None,
    crop_size: Sequence[int] | None = None,
) -> Model:
    """Do what `load` does, but ignore `min_height` if the detector is not a joint model."""
    runtime = Runtime.from_options(device, precision)
    if min_height is not None and min_height < MIN_PERSON_HEIGHT:
        raise InputError(
            f"Expected `min_height` >= {MIN_PERSON_HEIGHT}, got `min_height={min_height}`."
        )
    source = DEFAULT_WEIGHTS_PATH if model is None else model
    height, crop_size = min_height, None if crop_size is None else tuple(crop_size)
    if not callable(source) and is_index(Path(source)):
        with Index(source) as index:
            height = min_height or index.settings.min_height
            detector = _find_stored_detector(index) if detector is None else detector
            source, preprocessing = _find_stored_model(index)
        if preprocessing:
            normalization = normalization or preprocessing.normalization
            crop_size = crop_size or preprocessing.crop_size
    if is_external_embedder(source):
        predictor, info = _load_external_embedder(source, runtime, normalization, crop_size)
    elif normalization is None and crop_size is None:
        predictor, info = _load_predictor(source, runtime, height)
    else:
        raise InputError(
            "`normalization` and `crop_size` apply only to another library's embedder, such as an "
            ".onnx file. Leave them out."
        )
    loaded_detector = None if detector is None else _load_detector(detector, runtime, height)
    result = Model(predictor, info, loaded_detector, weighting)
    former_defaults: dict[str, Model] = {}

    def load_former_default(index: Index) -> Model | None:
        fingerprint = index.settings.model
        if fingerprint in FORMER_DEFAULT_FINGERPRINTS and fingerprint not in former_defaults:
            former = _load_predictor(index.path, runtime, min_height)
            former_defaults[fingerprint] = Model(*former, loaded_detector, weighting)
        return former_defaults.get(fingerprint)

    if model in (None, DEFAULT_MODEL_NAME):
        result.load_for_index = load_former_default
    return result


def _find_stored_model(index: Index) -> tuple[str | Path, Preprocessing | None]:
    """Return the model that made `index`, and the preprocessing of an ONNX embedder."""
    fingerprint = index.settings.model
    if fingerprint.startswith(CALLABLE_PREFIX):
        raise InputError(
            f"{index.path} was made with a Python callable ({fingerprint}), of which it has no "
            "copy. Use it from Python, with that callable as the model."
        )
    if preprocessing := fingerprint.partition("/")[2]:
        return index.path / ONNX_MODEL_NAME, Preprocessing.parse(preprocessing)
    return HISTOGRAM if fingerprint == HISTOGRAM else index.path, None


def _find_stored_detector(index: Index) -> str | Path | None:
    """Return the index's copy of a separate detector, if it has one."""
    path = next(index.path.glob(f"{DETECTOR_STEM}.*"), None)
    name = (index.settings.detector or "").partition(" ")[0]
    return f"{name}:{path}" if path and name.startswith(TORCHVISION_PREFIX) else path


def _load_external_embedder(
    source: ModelSource,
    runtime: Runtime,
    normalization: str | None,
    crop_size: Sequence[int] | None,
) -> tuple[Predictor, ModelInfo]:
    if not callable(source):
        embedder = OnnxEmbedder(Path(source), normalization, crop_size)
        graph, calibration = embedder.graph, embedder.calibration
        fingerprint = f"{graph.fingerprint}/{embedder.preprocessing}"
        info = ModelInfo(fingerprint, graph.path, graph.precision, "cpu")
        if calibration:
            info = info._replace(
                threshold=calibration.threshold, impostor_mean=calibration.impostor_mean
            )
        return embedder, info
    fingerprint, preprocessing = fingerprint_callable(source), None
    if isinstance(source, nn.Module) or normalization is not None or crop_size is not None:
        name = get_callable_name(source)
        preprocessing = Preprocessing.from_options(name, normalization, crop_size)
        fingerprint += f"/{preprocessing}"
    precision = runtime.precision if runtime.precision in AUTOCAST_DTYPES else "fp32"
    info = ModelInfo(fingerprint, None, precision, str(runtime.device))
    return build_callable_embedder(source, preprocessing, runtime), info


def _load_predictor(
    name: ModelSource, runtime: Runtime, min_height: int | None
) -> tuple[Predictor, ModelInfo]:
    if name == HISTOGRAM:
        return Histogram(), ModelInfo(HISTOGRAM, None, "fp32", "cpu")
    if isinstance(name, BaseNetwork):  # copied, because optimization is irreversible
        network, fingerprint = deepcopy(name), fingerprint_callable(name)
        path, int8_validated = None, False
    else:
        assert not callable(name)
        weights = load_weights(name)
        network, fingerprint = weights.network, weights.compute_fingerprint()
        path, int8_validated = weights.path, INT8_VALIDATED in weights.provenance
    if min_height and network.config.kind == "joint":
        frames = network.config.frames.model_copy(update={"min_height": min_height})
        network.config = network.config.model_copy(update={"frames": frames})
    runtime = optimize_for_inference(network, runtime, fingerprint, int8_validated=int8_validated)
    info = ModelInfo(fingerprint, path, runtime.precision, str(runtime.device), network.threshold)
    return build_predictor(network, runtime), info


def _load_detector(name: ModelSource, runtime: Runtime, min_height: int | None) -> Detector:
    if isinstance(name, BaseNetwork):
        return _load_joint_detector(name, runtime, min_height)
    if isinstance(name, DETECTION_MODEL_TYPES):
        return TorchvisionDetector(name, runtime, fingerprint_callable(name))
    if callable(name):
        return CallableDetector(name)
    if isinstance(name, str) and name in NAMED_DETECTORS:
        detector: Detector = NAMED_DETECTORS[name]()
        return detector
    path = Path(name)
    if str(name).startswith(TORCHVISION_PREFIX) and not path.exists():
        return load_torchvision_detector(str(name), runtime)
    if is_onnx_file(path):
        return YoloDetector(path)
    if path.is_file() and path.suffix.lower() == ".json":
        return CocoResults(path)
    if path.is_file() and path.suffix.lower() in (".txt", ".csv"):
        return MotDetections(path)
    if (path / "preprocessor_config.json").is_file() or _is_hub_name(path):
        return HubDetector(str(name), runtime)
    if resolve_weights_path(path).is_file():
        return _load_joint_detector(path, runtime, min_height)
    if not path.is_dir():
        raise InputError(
            f"Unknown `detector={name}`. Expected a joint model, a YOLO .onnx file, a torchvision "
            "or hub detector, a detections file or a name. "
            f"{format_suggestion(str(name), NAMED_DETECTORS)}"
        )
    dataset = load_dataset(path)
    return GroundTruth(dataset.train + dataset.test)


def _load_joint_detector(
    source: Path | BaseNetwork, runtime: Runtime, min_height: int | None
) -> Detector:
    predictor, info = _load_predictor(source, runtime, min_height)
    if not isinstance(predictor, JointPredictor):
        name = info.path or "The network"
        raise InputError(f"{name} embeds crops and detects nobody. Pass it as `model`.")
    return JointDetector(predictor, str(info), info.path)


def _is_hub_name(path: Path) -> bool:
    """Return whether `path` is owner/name. A mistyped local path must not reach the hub."""
    is_local = path.parent.exists() or path.suffix.lower() in FILE_SUFFIXES
    return len(path.parts) == 2 and not path.is_absolute() and not is_local
