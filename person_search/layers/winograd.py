"""Winograd's 3x3 convolution (Lavin and Gray, 2016).

Along one axis, m outputs take m + 2 multiplications instead of 3m.
"""

from functools import cache, lru_cache
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from person_search.structures import FloatArray

MAX_UNTILED_LENGTH = 8  # longer axes are tiled, because rounding error grows with the tile size
TILE_LENGTH = 4


class AxisTiling(NamedTuple):
    tile_length: int
    overlap: int  # cells read from each neighbouring tile: 1, or 0 if one tile spans the axis

    @classmethod
    def for_length(cls, length: int) -> AxisTiling:
        return cls(length, 0) if length <= MAX_UNTILED_LENGTH else cls(TILE_LENGTH, 1)


class Tiling(NamedTuple):
    rows: AxisTiling
    columns: AxisTiling

    @classmethod
    def for_size(cls, height: int, width: int) -> Tiling:
        return cls(AxisTiling.for_length(height), AxisTiling.for_length(width))

    def count_tiles(self, height: int, width: int) -> int:
        return ceil(height / self.rows.tile_length) * ceil(width / self.columns.tile_length)


class Transforms(NamedTuple):
    """Matrices between a tile's cells and its P interpolation points."""

    input: Tensor  # (P, input cells)
    kernel: Tensor  # (P, 9)
    output: Tensor  # (output cells, P)


def transform_kernel(weight: Tensor, tiling: Tiling) -> Tensor:
    """Map `weight` (C_out, C_in, 3, 3) to the Winograd domain, as (P, C_out, C_in)."""
    return _batched_matmul(_get_transforms(tiling).kernel, weight.flatten(2).mT).transpose(0, 1)


def winograd_conv2d(x: Tensor, kernel: Tensor, tiling: Tiling) -> Tensor:
    """Convolve `x` (N, C, H, W) with a transformed `kernel`, at stride 1 and padding 1."""
    batch_size, channels, height, width = x.shape
    transforms = _get_transforms(tiling)
    tiles = x.permute(0, 2, 3, 1).flatten(1, 2)
    if is_tiled := tiling.count_tiles(height, width) > 1:
        input_indices, output_indices = _get_tile_indices(height, width)
        tiles = functional.pad(tiles, (0, 0, 0, 1)).index_select(1, input_indices)
        tiles = tiles.view(-1, transforms.input.shape[1], channels)
    points = _batched_matmul(transforms.input, tiles).transpose(0, 1)
    products = _PointwiseProduct.apply(points, kernel)
    cells = _batched_matmul(transforms.output, products.transpose(0, 1))
    if is_tiled:
        cells = cells.view(batch_size, -1, cells.shape[2]).index_select(1, output_indices)
    return cells.view(batch_size, height, width, -1).permute(0, 3, 1, 2)


def _batched_matmul(matrix: Tensor, batch: Tensor) -> Tensor:
    """Return `matrix @ batch`, without the copy that matmul makes of a transposed batch."""
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


class _PointwiseProduct(torch.autograd.Function):
    """`points @ kernel.mT`. Autograd's own kernel gradient would need a slow transposition."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(points, kernel)
        return torch.bmm(points, kernel.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        points, kernel = ctx.saved_tensors
        return torch.bmm(gradient, kernel), torch.bmm(gradient.mT, points)


@lru_cache(32)
@torch.inference_mode(False)  # the cached tensors may be used in training later
def _get_tile_indices(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the indices that gather tiles from a flattened map, and the map from output tiles.

    The index `height * width` stands for padding.
    """
    tiling = Tiling.for_size(height, width)
    indices = torch.arange(height * width).view(height, width)
    for axis, (length, overlap) in enumerate(tiling):
        end_padding = overlap + -indices.shape[axis] % length
        padding = [0, 0] * (indices.dim() - 1 - axis) + [overlap, end_padding]
        indices = functional.pad(indices, padding, value=height * width)
        indices = indices.unfold(axis, length + 2 * overlap, length)
    interior = indices.narrow(2, tiling.rows.overlap, tiling.rows.tile_length)
    interior = interior.narrow(3, tiling.columns.overlap, tiling.columns.tile_length)
    return indices.flatten(), interior.flatten().argsort()[: height * width]


@cache
@torch.inference_mode(False)
def _get_transforms(tiling: Tiling) -> Transforms:
    pairs = zip(*map(_get_toom_cook_matrices, tiling), strict=True)
    return Transforms(*(torch.from_numpy(np.kron(*pair)).float() for pair in pairs))


def _get_toom_cook_matrices(axis: AxisTiling) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the transforms along one axis, for points spaced evenly on the projective line."""
    if axis.tile_length == 1:  # the kernel's outer taps would only read padding
        return np.eye(1), np.eye(1, 3, 1), np.eye(1)
    point_count = axis.tile_length + 2
    angles = np.pi * np.arange(point_count)[:, None] / point_count

    def get_vandermonde(term_count: int) -> FloatArray:
        powers = np.arange(term_count)
        return np.asarray(np.sin(angles) ** powers * np.cos(angles) ** powers[::-1])

    input_transform = np.linalg.inv(get_vandermonde(point_count)).T
    if not axis.overlap:
        input_transform = input_transform[:, 1:-1]
    return input_transform, get_vandermonde(3), get_vandermonde(axis.tile_length).T
