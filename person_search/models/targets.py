"""Training targets: validation, ignore regions and per-image random sampling."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchvision.ops import box_area

from person_search.errors import InputError

# "boxes" (N, 4), and optionally "person_ids" (N,), "ignore_boxes" (M, 4), "background_weight" ().
type Target = Mapping[str, Tensor]

MAX_IGNORED_FRACTION = 0.5  # of a negative box's area


def check_targets(targets: object, image_count: int) -> None:
    """Raise `InputError` unless `targets` holds one valid target for each image."""
    if not image_count:
        raise InputError("In training mode, expected at least one image in `images`, got none.")
    if not isinstance(targets, Sequence) or len(targets) != image_count:
        actual = len(targets) if isinstance(targets, Sequence) else type(targets).__name__
        raise InputError(
            f"In training mode, expected `targets` to be a list of {image_count} dicts, got "
            f"{actual}. For inference, call eval() first."
        )
    for index, target in enumerate(targets):
        if not isinstance(target, Mapping) or "boxes" not in target:
            raise InputError(f"Expected targets[{index}] to be a dict with the key 'boxes'.")
        for key in target.keys() & {"boxes", "ignore_boxes"}:
            check_boxes(target[key], f"targets[{index}]['{key}']")
        boxes = target["boxes"]
        if not (boxes[:, 2:] > boxes[:, :2]).all():
            raise InputError(
                f"Expected x1 < x2 and y1 < y2 in targets[{index}]['boxes'], got {boxes.tolist()}."
            )
        if "person_ids" in target:
            check_labels(target["person_ids"], len(boxes), f"targets[{index}]['person_ids']")


def check_boxes(boxes: object, name: str) -> None:
    if not isinstance(boxes, Tensor) or boxes.dim() != 2 or boxes.shape[1] != 4:
        raise InputError(f"Expected {name} to be a tensor of shape (N, 4), got {_describe(boxes)}.")


def check_labels(labels: object, count: int, name: str) -> None:
    if not isinstance(labels, Tensor) or labels.shape != (count,) or labels.is_floating_point():
        raise InputError(
            f"Expected {name} to be an integer tensor of shape ({count},), got {_describe(labels)}."
        )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__


def is_ignored(boxes: Tensor, target: Target) -> Tensor:
    """Return a mask (N,) of the `boxes` (N, 4) that lie mostly inside one ignore region."""
    regions = target.get("ignore_boxes", boxes[:0])
    top_left = torch.maximum(boxes[:, None, :2], regions[:, :2])
    bottom_right = torch.minimum(boxes[:, None, 2:], regions[:, 2:])
    intersections = (bottom_right - top_left).clamp(min=0).prod(2)
    areas: Tensor = box_area(boxes)
    return (intersections > MAX_IGNORED_FRACTION * areas[:, None]).any(1)


def get_loss_weights(is_negative: Tensor, target: Target) -> Tensor:
    """Return classification loss weights: the target's background weight for negatives, else 1."""
    return torch.where(is_negative, target.get("background_weight", 1.0), 1.0)


def make_generators(
    seeds: Sequence[int] | None, count: int, device: torch.device
) -> list[torch.Generator | None]:
    """Return a generator for each of `count` images. None stands for the global one."""
    if seeds is None:
        return [None] * count
    if len(seeds) != count:
        raise InputError(f"Expected one of `seeds` for each of {count} images, got {len(seeds)}.")
    return [torch.Generator(device).manual_seed(int(seed)) for seed in seeds]


def shuffle_rows(rows: Tensor, generator: torch.Generator | None) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator, device=rows.device)]
