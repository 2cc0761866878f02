"""Augmentation of whole batches on the training device, with no host synchronisation.

Images are float tensors (N, 3, H, W) from 0 to 1. Each image gets its own random parameters, from
torch's default generator.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from person_search.config.schema import CropAugmentationConfig, PhotometricConfig

COLOR_JITTER_PROBABILITY = 0.8
DOWNSCALE_FACTORS = 1.7, 2.6
NOISE_PROBABILITY = 0.25
MAX_NOISE_STD = 0.03


def augment_crops(crops: Tensor, config: CropAugmentationConfig, identity_stride: int) -> Tensor:
    """Apply `config` to `crops`, in which rows `identity_stride` apart are different people."""
    if config.box_jitter:
        crops = jitter_boxes(crops)
    if config.occlusion:
        crops = paste_occluders(crops, crops.roll(identity_stride, 0), config.occlusion)
    if config.erasing:
        crops = erase_rectangles(crops, config.erasing)
    return augment_photometric(crops, config)


def augment_photometric(images: Tensor, config: PhotometricConfig) -> Tensor:
    """Apply the transforms that move no box."""
    if config.color_jitter:
        images = jitter_colors(images, config.color_jitter)
    if config.degradation:
        images = degrade_images(images, config.degradation)
    if config.grayscale:
        gray = images.mean(1, keepdim=True)
        images = torch.where(_sample_mask(images, config.grayscale), gray, images)
    return images


def mix_appearances(
    crops: Tensor, probability: float, identity_stride: int
) -> tuple[Tensor, Tensor]:
    """Synthesise new appearances by hue rotation, swapping lower bodies, and mixup.

    Returns:
        The crops, and a mask (N,) of those that were selected, whose labels no longer apply.
    """
    _, y = _get_coordinates(crops)
    mixed = _rotate_hues(crops, 0.3)
    lower_body = ((y - _sample_uniform(crops, -0.1, 0.25)) * 12).sigmoid()
    mixed = mixed.lerp(mixed.roll(identity_stride, 0), lower_body * _sample_mask(crops, 0.35))
    mixup_weight = _sample_uniform(crops, 0, 0.5) * _sample_mask(crops, 0.3)
    mixed = mixed.lerp(mixed.roll(3 * identity_stride, 0), mixup_weight)
    selected = _sample_mask(crops, probability)
    return torch.where(selected, mixed, crops), selected.flatten()


def jitter_boxes(crops: Tensor) -> Tensor:
    """Imitate detector boxes: move each edge, and sometimes shear or keep only the upper body."""
    left = _sample_uniform(crops, -1.15, -0.72)
    right = _sample_uniform(crops, 0.72, 1.15)
    top = _sample_uniform(crops, -1.08, -0.88)
    bottom = _sample_uniform(crops, 0.86, 1.08)
    bottom = torch.where(_sample_mask(crops, 0.12), _sample_uniform(crops, 0, 0.8), bottom)
    shear = _sample_uniform(crops, -0.15, 0.15) * _sample_mask(crops, 0.3)
    x, y = _get_coordinates(crops)
    return _resample(
        crops, left.lerp(right, (x + 1) / 2) + shear * y, top.lerp(bottom, (y + 1) / 2)
    )


def paste_occluders(crops: Tensor, occluders: Tensor, probability: float) -> Tensor:
    """Blend an ellipse of each occluder over one side of its crop, or over the legs."""
    is_below = _sample_mask(crops, 0.25)
    side = torch.where(_sample_mask(crops, 0.5), -1.0, 1.0) * _sample_uniform(crops, 0.7, 1.3)
    x_shift = torch.where(is_below, _sample_uniform(crops, -0.5, 0.5), side)
    y_shift = torch.where(
        is_below, _sample_uniform(crops, 0.9, 1.5), _sample_uniform(crops, -0.1, 0.6)
    )
    x, y = _get_coordinates(crops)
    x, y = x - x_shift, y - y_shift
    squared_radius = (x / torch.where(is_below, 1.1, 0.72)).square() + y.square()
    alpha = ((1 - squared_radius) * 8).clamp(0, 1) * _sample_mask(crops, probability)
    return crops.lerp(_resample(occluders, x, y), alpha)


def erase_rectangles(images: Tensor, probability: float) -> Tensor:
    """Fill one rectangle with a random colour of low saturation."""
    x, y = _get_coordinates(images)
    in_columns = (x - _sample_uniform(images, -1, 1)).abs() < _sample_uniform(images, 0.15, 0.8)
    in_rows = (y - _sample_uniform(images, -1, 1)).abs() < _sample_uniform(images, 0.08, 0.4)
    color = _sample_uniform(images, 0.1, 0.8) + _sample_uniform(images, -0.1, 0.1, channels=3)
    return torch.where(in_columns & in_rows & _sample_mask(images, probability), color, images)


def jitter_colors(images: Tensor, strength: float) -> Tensor:
    """Scale saturation, contrast, brightness, white balance and gamma by log-uniform factors."""
    strengths = strength * _sample_mask(images, COLOR_JITTER_PROBABILITY)

    def sample_factor(log_limit: float, channels: int = 1) -> Tensor:
        return (_sample_uniform(images, -log_limit, log_limit, channels) * strengths).exp()

    gray = images.mean(1, keepdim=True)
    images = gray.lerp(images, sample_factor(0.35))
    images = gray.mean((2, 3), keepdim=True).lerp(images, sample_factor(0.3))
    gain = sample_factor(0.35) * sample_factor(0.08, channels=3)
    return (images * gain).clamp(0, 1).pow(sample_factor(0.25))


def degrade_images(images: Tensor, probability: float) -> Tensor:
    """Lower the resolution with `probability`, and add sensor noise to some images."""
    size = images.shape[2:]
    for factor in DOWNSCALE_FACTORS:
        downscaled = functional.interpolate(
            images, [math.ceil(side / factor) for side in size], mode="area"
        )
        selected = _sample_mask(images, probability / len(DOWNSCALE_FACTORS))
        images = torch.where(
            selected, functional.interpolate(downscaled, size, mode="bilinear"), images
        )
    std = _sample_uniform(images, 0, MAX_NOISE_STD) * _sample_mask(images, NOISE_PROBABILITY)
    return (images + std * torch.randn_like(images)).clamp(0, 1)


def _rotate_hues(images: Tensor, probability: float) -> Tensor:
    """Rotate colours about the grey axis of the RGB cube."""
    angle = _sample_uniform(images, -math.pi, math.pi) * _sample_mask(images, probability)
    gray = images.mean(1, keepdim=True)
    quadrature = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    return (gray + (images - gray) * angle.cos() + quadrature * angle.sin()).clamp(0, 1)


def _sample_uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """Return random values (N, channels, 1, 1)."""
    return images.new_empty(len(images), channels, 1, 1).uniform_(low, high)


def _sample_mask(images: Tensor, probability: float) -> Tensor:
    return _sample_uniform(images, 0, 1) < probability


def _get_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixel centres x (W,) and y (H, 1), with the image's edges at -1 and 1."""
    y, x = ((2 * torch.arange(n, device=images.device) + 1) / n - 1 for n in images.shape[2:])
    return x, y[:, None]


def _resample(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample `images` at coordinates that broadcast to (N, 1, H, W)."""
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)[:, 0]
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
