"""Faster CPU kernels for convolution and RoIAlign, and the pass that selects them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck

from person_search.layers.roi_pooler import RoIPooler
from person_search.layers.tracing import is_eager_on_cpu
from person_search.layers.winograd import Tiling, transform_kernel, winograd_conv2d

MAX_IM2COL_CELLS = 16
MIN_WINOGRAD_CHANNELS = 64  # with fewer, the input and output transforms cost more than they save
MAX_WINOGRAD_CHANNELS_PER_TILE = 16  # with more, the kernel transform does
MIN_DEFERRED_CELL_RATIO = 3  # of pooled cells to feature map cells


def optimize_for_cpu[T: nn.Module](network: T) -> T:
    """Switch the eligible layers of a network to faster CPU kernels.

    Outputs and gradients are unchanged up to rounding, and so are the parameters and `state_dict`.
    Other layers, such as dilated or grouped convolutions, are unchanged. On another device and
    during export, the switched layers use the standard kernels.

    Args:
        network: Any module. It is changed in place.

    Returns:
        The same network.
    """
    for module in network.modules():
        if is_plain_conv(module):
            module.__class__ = FastConv2d
        elif type(module) is RoIPooler and module.mode == "align":
            module.__class__ = FastRoIAlign
    return network


def is_plain_conv(module: nn.Module) -> bool:
    """Return whether `module` is a dense, undilated convolution, zero-padded by half its kernel."""
    return (
        isinstance(module, nn.Conv2d)
        and type(module) in (nn.Conv2d, FastConv2d)  # a subclass may compute anything
        and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        and module.padding == tuple((size - 1) / 2 for size in module.kernel_size)
    )


class DeferredRoIAlign(NamedTuple):
    """A feature map and the RoIAlign that follows the next 1x1 convolution. The two commute."""

    feature_map: Tensor
    roi_align: Callable[[Tensor, int], Tensor]  # takes a feature map and an output stride


class FastConv2d(nn.Conv2d):
    """A convolution that uses Winograd's algorithm or im2col where either is faster."""

    # Transformed kernels. Set it to {} only when the weights will not change again.
    kernel_cache: dict[Tiling, Tensor] | None = None

    def forward(self, x: Tensor | DeferredRoIAlign) -> Tensor:
        if isinstance(x, DeferredRoIAlign):
            projected = functional.conv2d(x.feature_map, self.weight)
            return self._add_bias(x.roi_align(projected, self.stride[0]))
        is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (is_eager_on_cpu(x) and is_float32 and x.dim() == 4):
            return super().forward(x)
        if tiling := self._get_tiling(x):
            return self._add_bias(winograd_conv2d(x, self._get_kernel(tiling), tiling))
        if self.training and x.shape[2] * x.shape[3] <= MAX_IM2COL_CELLS:
            return self._forward_im2col(x)
        return super().forward(x)

    def _get_tiling(self, x: Tensor) -> Tiling | None:
        """Return the Winograd tiling of `x`, or None if the standard kernel is faster."""
        if (self.kernel_size, self.stride) != ((3, 3), (1, 1)):
            return None
        tiling = Tiling.for_size(*x.shape[2:])
        max_channels = MAX_WINOGRAD_CHANNELS_PER_TILE * len(x) * tiling.count_tiles(*x.shape[2:])
        return tiling if MIN_WINOGRAD_CHANNELS <= self.in_channels <= max_channels else None

    def _get_kernel(self, tiling: Tiling) -> Tensor:
        if self.kernel_cache is None:
            return transform_kernel(self.weight, tiling)
        if tiling not in self.kernel_cache:
            self.kernel_cache[tiling] = transform_kernel(self.weight, tiling)
        return self.kernel_cache[tiling]

    def _forward_im2col(self, x: Tensor) -> Tensor:
        """Convolve by one matrix product, which halves the backward time on tiny maps."""
        rows, columns = self.kernel_size
        padding = 0, 0, columns // 2, columns // 2, rows // 2, rows // 2
        padded = functional.pad(x.permute(0, 2, 3, 1), padding)
        patches = padded.unfold(1, rows, self.stride[0]).unfold(2, columns, self.stride[1])
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        output = functional.linear(patches.movedim(3, -1).flatten(3), weight, self.bias)
        return output.permute(0, 3, 1, 2)

    def _add_bias(self, output: Tensor) -> Tensor:
        if self.bias is None:
            return output
        bias = self.bias[:, None, None]
        return output + bias if output.requires_grad else output.add_(bias)


class FastRoIAlign(RoIPooler):
    """RoIAlign as an embedding bag, since each output is a weighted sum of feature map cells.

    That operator is vectorized and multi-threaded on a CPU, and torchvision's is neither.
    """

    def apply_head(
        self, head: nn.Module, feature_map: Tensor, rois: Tensor, pooled: Tensor | None = None
    ) -> Tensor:
        """With many RoIs, run the head's leading 1x1 convolutions once, on the whole map."""
        pooled_cell_count = len(rois) * self.output_size[0] * self.output_size[1]
        should_defer = (
            is_eager_on_cpu(feature_map)
            and pooled_cell_count > MIN_DEFERRED_CELL_RATIO * feature_map[:, 0].numel()
            and _starts_with_pointwise_convs(head)
        )
        if should_defer:
            roi_align = partial(self._roi_align, rois)
            output: Tensor = head(DeferredRoIAlign(feature_map.float(), roi_align))
            return output
        return super().apply_head(head, feature_map, rois, pooled)

    def _pool(self, feature_map: Tensor, rois: Tensor) -> Tensor:
        if is_eager_on_cpu(feature_map) and len(rois):
            return self._roi_align(rois, feature_map)
        return super()._pool(feature_map, rois)

    def _roi_align(self, rois: Tensor, feature_map: Tensor, step: int = 1) -> Tensor:
        """Return every `step`-th row and column of RoIAlign's output."""
        _, channels, height, width = feature_map.shape
        boxes = rois[:, 1:] / self.stride - 0.5 * self.aligned
        sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0 if self.aligned else 1)
        row_count, column_count = self.output_size
        rows, y_weights = self._get_taps(boxes[:, 1], sizes[:, 1], row_count, step, height)
        columns, x_weights = self._get_taps(boxes[:, 0], sizes[:, 0], column_count, step, width)
        rows = (rois[:, 0, None, None].int() * height + rows) * width
        indices = rows[:, :, None, :, None] + columns[:, None, :, None]
        weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None]).flatten()
        nonzero = weights.nonzero()[:, 0]
        bag_starts = torch.arange(0, len(weights), indices[0, 0, 0].numel())
        output = functional.embedding_bag(
            indices.flatten()[nonzero],
            feature_map.float().permute(0, 2, 3, 1).reshape(-1, channels),
            torch.searchsorted(nonzero, bag_starts).int(),
            mode="sum",
            per_sample_weights=weights[nonzero],
        )
        return output.view(*indices.shape[:3], channels).permute(0, 3, 1, 2)

    def _get_taps(
        self, starts: Tensor, lengths: Tensor, bin_count: int, step: int, map_length: int
    ) -> tuple[Tensor, Tensor]:
        """Return the cell indices (R, bins, K) that each bin reads along one axis, and weights."""
        bin_sizes = (lengths / bin_count)[:, None, None]
        if self.sampling_ratio:
            sample_counts = torch.full_like(bin_sizes, self.sampling_ratio)
        else:
            sample_counts = bin_sizes.ceil().clamp(min=1)
        samples = torch.arange(int(sample_counts.max()))
        offsets = torch.arange(0, bin_count, step)[:, None] + (samples + 0.5) / sample_counts
        points = starts[:, None, None] + bin_sizes * offsets
        is_valid = (samples < sample_counts) & (points >= -1) & (points <= map_length)
        is_valid &= (bin_sizes > 0) | (self.sampling_ratio > 0)  # an empty box has no samples
        points = points.clamp(0, map_length - 1)
        first_cells = points[..., :1].floor()
        cells = first_cells + torch.arange(int((points - first_cells).where(is_valid, 0).max()) + 2)
        bilinear_weights = (1 - (points[..., None] - cells[..., None, :]).abs()).clamp(min=0)
        return cells.int(), ((is_valid / sample_counts)[..., None] * bilinear_weights).sum(2)


def _starts_with_pointwise_convs(head: nn.Module) -> bool:
    """Return whether only 1x1 `FastConv2d` layers read the input of `head`."""
    while type(head).forward is nn.Sequential.forward and any(head.children()):
        head = next(filter(None, head.children()))  # an empty `nn.Sequential` is falsy
    if type(head) is not Bottleneck or not isinstance(head.downsample, nn.Sequential):
        return False
    convs = head.conv1, head.downsample[0]
    return all(isinstance(conv, FastConv2d) and conv.kernel_size == (1, 1) for conv in convs)
