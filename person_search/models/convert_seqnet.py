"""Conversion of checkpoints from the published SeqNet code."""

import warnings
from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from person_search.config.loader import load_recipe
from person_search.errors import InputError
from person_search.models.base import BaseNetwork
from person_search.models.factory import build_network
from person_search.models.torch_files import load_torch_file

# The checkpoint's key prefix for each of this package's.
SEQNET_PREFIXES = {
    "backbone.body.": "backbone.",
    "backbone.res5.": "roi_heads.reid_head.",
    "rpn.": "rpn.",
    "roi_heads.first_res5.": "roi_heads.box_head.",
    "roi_heads.first_box_predictor.": "roi_heads.faster_rcnn_predictor.",
    "roi_heads.box_predictor.": "roi_heads.box_predictor.",
    "embedder.levels.roi_input.": "roi_heads.embedding_head.projectors.feat_res4.",
    "embedder.levels.res5.": "roi_heads.embedding_head.projectors.feat_res5.",
    "embedder.length_norm.": "roi_heads.embedding_head.rescaler.",
}
LOOKUP_TABLE_KEY, QUEUE_KEY = "roi_heads.reid_loss.lut", "roi_heads.reid_loss.cq"
PRW_QUEUE_SIZE = 500
MAX_LISTED_KEYS = 12


def read_seqnet(path: Path) -> BaseNetwork:
    """Return the `seqnet` network with the weights of the checkpoint at `path`."""
    checkpoint = _read_tensors(path)
    is_prw = QUEUE_KEY in checkpoint and checkpoint[QUEUE_KEY].shape[:1] == (PRW_QUEUE_SIZE,)
    network = build_network(load_recipe("seqnet-prw" if is_prw else "seqnet").model)
    state = network.state_dict()
    source_keys = {
        key: key.replace(prefix, seqnet_prefix, 1)
        for key in state
        for prefix, seqnet_prefix in SEQNET_PREFIXES.items()
        if key.startswith(prefix)
    }
    _check_keys(path, source_keys.values(), checkpoint.keys() - {LOOKUP_TABLE_KEY, QUEUE_KEY})
    for key, source_key in source_keys.items():
        if source_key not in checkpoint:  # num_batches_tracked
            continue
        target, tensor = state[key], checkpoint[source_key]
        has_two_classes = "box_predictor." in key and target.ndim
        expected_shape = (2 * len(target), *target.shape[1:]) if has_two_classes else target.shape
        if tensor.shape != expected_shape and target.ndim:
            raise InputError(
                f"{path} is not a ResNet-50 SeqNet checkpoint: '{source_key}' has shape "
                f"{tuple(tensor.shape)}, expected {tuple(expected_shape)}."
            )
        if has_two_classes:
            # A softmax over background and person is the sigmoid of their logits' difference.
            background, person = tensor.float().chunk(2)
            tensor = person - background if ".cls_score." in key else person
        target.copy_(tensor.reshape(target.shape))
    return network.eval()


def _read_tensors(path: Path) -> dict[str, Tensor]:
    remedy = "Expected the .pth file that SeqNet's training writes."
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}. {remedy}")
    try:
        with warnings.catch_warnings(action="ignore"):  # about unusual pickles, which then fail
            content = load_torch_file(path)
    except Exception as error:  # an unpickler can raise any exception on a corrupt file
        raise InputError(
            f"{path} is truncated, is not a PyTorch checkpoint, or holds pickled objects, whose "
            f"code is never executed. {remedy}"
        ) from error
    state = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(state, dict):
        raise InputError(f"{path} holds no state dict. {remedy}")
    # Newer versions of torchvision wrap the RPN's convolution in two containers.
    return {
        str(key).replace("rpn.head.conv.0.0.", "rpn.head.conv."): value
        for key, value in state.items()
        if isinstance(value, Tensor)
    }


def _check_keys(path: Path, expected: Collection[str], actual: Collection[str]) -> None:
    missing, unexpected = (
        sorted(key for key in keys if not key.endswith(".num_batches_tracked"))
        for keys in ({*expected} - {*actual}, {*actual} - {*expected})
    )
    if missing or unexpected:
        raise InputError(
            f"{path} is not a checkpoint of the published SeqNet code.\n"
            f"Missing keys: {_format_keys(missing)}.\nUnexpected keys: {_format_keys(unexpected)}."
        )


def _format_keys(keys: list[str]) -> str:
    suffix = f" and {len(keys) - MAX_LISTED_KEYS} more" if len(keys) > MAX_LISTED_KEYS else ""
    return ", ".join(map(ascii, keys[:MAX_LISTED_KEYS])) + suffix or "none"
