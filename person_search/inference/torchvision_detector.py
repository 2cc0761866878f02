"""torchvision's detection models as detectors."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from person_search.errors import InputError, format_suggestion
from person_search.inference.device import Runtime
from person_search.inference.predictor import Detector
from person_search.models.pretrained import read_state_dict
from person_search.structures import FloatArray, ImageArray
from person_search.utils.file_io import hash_file

TORCHVISION_PREFIX = "torchvision/"
DETECTION_MODEL_TYPES = GeneralizedRCNN, detection.RetinaNet, detection.FCOS, detection.ssd.SSD
PERSON_LABEL = 1  # in COCO, and in a model whose only other class is the background
# torchvision sets the batch norms' epsilon to 0 when it loads its own weights into these.
ZERO_EPS_MODELS = {
    f"{name}_resnet50_fpn" for name in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
}


class TorchvisionDetector(Detector):
    """Runs a torchvision detection model, which it puts in evaluation mode on the device."""

    def __init__(
        self, model: nn.Module, runtime: Runtime, fingerprint: str, weights_path: Path | None = None
    ) -> None:
        self.model = model.eval().to(runtime.device)
        self.runtime = runtime
        self.fingerprint = fingerprint
        self.weights_path = weights_path

    @torch.no_grad()
    def detect(
        self, frame: ImageArray, path: Path | None, min_score: float
    ) -> tuple[FloatArray, FloatArray]:
        image = torch.from_numpy(frame.copy()).to(self.runtime.device).permute(2, 0, 1) / 255
        with self.runtime.autocast():
            [output] = self.model([image])
        is_person = output["labels"] == PERSON_LABEL
        boxes, scores = (output[key][is_person].float() for key in ("boxes", "scores"))
        return boxes.numpy(force=True), scores.numpy(force=True)


def load_torchvision_detector(source: str, runtime: Runtime) -> TorchvisionDetector:
    """Load `source`, which is torchvision/NAME for its COCO weights, or torchvision/NAME:FILE."""
    name, _, filename = source.removeprefix(TORCHVISION_PREFIX).partition(":")
    if name not in (names := models.list_models(detection)):
        raise InputError(
            f"torchvision has no detection model '{name}'. {format_suggestion(name, names)}"
        )
    url = models.get_model_weights(name).DEFAULT.url
    published_hash = Path(url).stem.rpartition("-")[2]
    path = Path(filename).expanduser() if filename else _download_weights(name, url, published_hash)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Expected the weights of torchvision's {name}.")
    model, file_hash = _build_model(name, read_state_dict(path, name), path), hash_file(path)
    if name in ZERO_EPS_MODELS and file_hash.startswith(published_hash):
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 0
    if isinstance(model, GeneralizedRCNN):  # without their poolers, these heads are skipped
        model.roi_heads.mask_roi_pool = model.roi_heads.keypoint_roi_pool = None
    return TorchvisionDetector(model, runtime, f"{TORCHVISION_PREFIX}{name} {file_hash}", path)


def _download_weights(name: str, url: str, hash_prefix: str) -> Path:
    """Return the file in torchvision's cache. torchvision's own loader would run its pickle."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot download {url} ({error}). Check the connection, or pass a local file as "
                f"`detector={TORCHVISION_PREFIX}{name}:FILE`."
            ) from error
    return path


def _build_model(name: str, state: Mapping[str, Tensor], path: Path) -> nn.Module:
    """Build the model with as many classes as `state` has, and load `state` strictly."""

    def build(class_count: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            model: nn.Module = models.get_model(
                name, weights=None, weights_backbone=None, num_classes=class_count
            )
        return model

    class_count = len(models.get_model_weights(name).DEFAULT.meta["categories"])
    model = build(class_count)
    # The first tensor that depends on the class count has a multiple of it as its length.
    for key, tensor in model.state_dict().items():
        if key in state and state[key].ndim == tensor.ndim and state[key].shape != tensor.shape:
            model = build(max(2, class_count * len(state[key]) // len(tensor)))
            break
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The tensors in {path} do not match torchvision's {name}. For a customised model, "
            "pass the module itself to `load`."
        ) from error
    return model
