"""RoIAlign and RoIPool."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops


class RoIPooler(nn.Module):
    """Pools regions of one feature map to a fixed size.

    Args:
        output_size: The height and width of each pooled region.
        stride: Input pixels for each cell of the feature map.
        sampling_ratio: RoIAlign's sampling points per bin and axis; 0 is adaptive.
        aligned: Whether RoIAlign shifts the boxes by half a cell.
        mode: "align" for RoIAlign, or "max" for RoIPool.
    """

    def __init__(
        self,
        output_size: tuple[int, int],
        stride: int,
        sampling_ratio: int = 0,
        aligned: bool = True,
        mode: Literal["align", "max"] = "align",
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.stride = stride
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned
        self.mode = mode

    def forward(self, feature_map: Tensor, rois: Tensor) -> Tensor:
        """Return float32 features (R, C, h, w) of `rois` (R, 5) in `feature_map` (B, C, H, W)."""
        with torch.autocast(feature_map.device.type, enabled=False):
            pooled = self._pool(feature_map.float(), rois)
        return pooled.contiguous(memory_format=torch.channels_last)

    def apply_head(
        self, head: nn.Module, feature_map: Tensor, rois: Tensor, pooled: Tensor | None = None
    ) -> Tensor:
        """Return `head(self(feature_map, rois))`. `pooled` is that input, if precomputed."""
        output: Tensor = head(self(feature_map, rois) if pooled is None else pooled)
        return output

    def _pool(self, feature_map: Tensor, rois: Tensor) -> Tensor:
        arguments = feature_map, rois, self.output_size, 1 / self.stride
        pooled: Tensor = (
            ops.roi_pool(*arguments)
            if self.mode == "max"
            else ops.roi_align(*arguments, self.sampling_ratio, self.aligned)
        )
        return pooled


def boxes_to_rois(boxes: list[Tensor]) -> Tensor:
    """Join each image's `boxes` (N_i, 4) into RoIs (R, 5), with the image index first."""
    return torch.cat(
        [functional.pad(rows, (1, 0), value=index) for index, rows in enumerate(boxes)]
    )
