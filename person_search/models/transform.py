"""Resizing, normalizing and batching of input images."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import roi_align

from person_search.errors import InputError
from person_search.layers.roi_pooler import boxes_to_rois
from person_search.layers.tracing import is_exporting
from person_search.media.image import resize_image

type Size = tuple[int, int]  # height, width

SIZE_DIVISIBLE = 32
WINDOW_SIZE_RATIOS = 4 / 3, 5 / 6  # a window's height and width, over its person's height
WINDOW_SIZE_DIVISIBLE = 16


class ImageTransform(nn.Module):
    """Turns RGB images (3, H, W), float in [0, 1] or uint8, into a normalized batch.

    The batch is on this module's device, in channels-last memory format.

    Args:
        image_mean: The mean of each channel, on the scale from 0 to 1.
        image_std: The standard deviation of each channel, on the same scale.
    """

    pixel_mean: Tensor  # (3,), on the scale from 0 to 255
    pixel_std: Tensor

    def __init__(self, image_mean: Sequence[float], image_std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("pixel_mean", 255.0 * torch.tensor(image_mean))
        self.register_buffer("pixel_std", 255.0 * torch.tensor(image_std))

    def forward(
        self,
        images: Sequence[Tensor],
        sizes: Sequence[Size] | None = None,
        mode: Literal["area", "torchvision"] = "area",
    ) -> ImageList:
        """Resize `images` to `sizes`, if given, and zero-pad them to one size."""
        if sizes is not None:
            pixels = [self._resize(*pair, mode) for pair in zip(images, sizes, strict=True)]
        else:
            pixels = [self._to_pixel_scale(image) for image in images]
        sizes = [(image.shape[1], image.shape[2]) for image in pixels]
        height, width = (
            max(side) + -max(side) % SIZE_DIVISIBLE for side in zip(*sizes, strict=True)
        )
        padded = [
            functional.pad(self._normalize(image), (0, 0, 0, width - w, 0, height - h))
            for image, (h, w) in zip(pixels, sizes, strict=True)
        ]
        return ImageList(torch.stack(padded).permute(0, 3, 1, 2), sizes)

    def batch_crops(self, crops: Tensor | Sequence[Tensor], size: Size) -> Tensor:
        """Resize `crops`, a batch or a sequence of images, and return a batch (N, 3, *size)."""
        if isinstance(crops, Tensor):
            pixels = self._resize(crops, size, "area")
        elif all(map(_is_cpu_uint8, crops)):  # stacked first, for a single copy to the device
            pixels = self._to_pixel_scale(
                torch.stack([_resize_uint8(crop, size) for crop in crops])
            )
        else:
            pixels = torch.stack([self._resize(crop, size, "area") for crop in crops])
        return self._normalize(pixels).contiguous().permute(0, 3, 1, 2)

    def resize(self, image: Tensor, size: Size, mode: str) -> Tensor:
        """Return `image` (3, H, W) at `size`, as an image that `forward` accepts."""
        if mode == "area" and _is_cpu_uint8(image):
            return _resize_uint8(image, size)
        return self._resize(image, size, mode) / 255

    def _resize(self, image: Tensor, size: Size, mode: str) -> Tensor:
        """Return `image` (..., 3, H, W) at `size`, on the scale from 0 to 255."""
        if is_exporting() or image.shape[-2:] == size:  # exported graphs take resized input
            return self._to_pixel_scale(image)
        if mode == "area" and image.dim() == 3 and _is_cpu_uint8(image):
            return self._to_pixel_scale(_resize_uint8(image, size))
        pixels = self._to_pixel_scale(image)
        with torch.autocast(pixels.device.type, enabled=False):
            if mode == "area" and size[0] < image.shape[-2]:
                rows, columns = map(_get_area_weights, image.shape[-2:], size, strict=True)
                return rows.to(pixels) @ pixels @ columns.to(pixels).T
            if image.dim() == 4:
                return functional.interpolate(pixels, size, mode="bilinear")
            return functional.interpolate(pixels[None], size, mode="bilinear")[0]

    def _to_pixel_scale(self, image: Tensor) -> Tensor:
        pixels = image.to(self.pixel_mean.device).to(self.pixel_mean.dtype)  # copy bytes, then cast
        return 255 * pixels if image.is_floating_point() else pixels

    def _normalize(self, pixels: Tensor) -> Tensor:
        """Map `pixels` (..., 3, H, W) to normalized values (..., H, W, 3)."""
        channels_last = pixels.permute(1, 2, 0) if pixels.dim() == 3 else pixels.permute(0, 2, 3, 1)
        return (channels_last - self.pixel_mean) / self.pixel_std


def _is_cpu_uint8(image: Tensor) -> bool:
    return image.is_cpu and image.dtype == torch.uint8


def _resize_uint8(image: Tensor, size: Size) -> Tensor:
    """Resize `image` (3, H, W) with OpenCV, whose area interpolation is the fastest on a CPU."""
    return torch.from_numpy(resize_image(image.permute(1, 2, 0).numpy(), *size)).permute(2, 0, 1)


def _get_area_weights(input_length: int, output_length: int) -> Tensor:
    """Return the matrix (output_length, input_length) of area interpolation along one axis."""
    step = input_length / output_length
    edges = step * torch.arange(output_length + 1, dtype=torch.float64)
    coverage = (edges[:, None] - torch.arange(input_length)).clamp(0, 1)
    return coverage.diff(dim=0) / step


def check_images(images: object, name: str) -> None:
    """Raise `InputError` unless `images` is a batch or a sequence of image tensors."""
    if not isinstance(images, Sequence | Tensor):
        raise InputError(f"Expected `{name}` to be a list of tensors, got {type(images).__name__}.")
    for image in images[:1] if isinstance(images, Tensor) and images.dim() else images:
        if not isinstance(image, Tensor):
            raise InputError(f"Expected `{name}` to hold tensors, got {type(image).__name__}.")
        has_valid_dtype = image.is_floating_point() or image.dtype == torch.uint8
        if image.dim() != 3 or image.shape[0] != 3 or not image.numel() or not has_valid_dtype:
            raise InputError(
                f"Expected each of `{name}` to be a float or uint8 tensor of shape (3, H, W), got "
                f"{image.dtype} of shape {tuple(image.shape)}."
            )


def get_box_scale(source_size: Size, input_size: Size, device: torch.device) -> Tensor:
    """Return the factors (4,) that map boxes from an image of `source_size` to `input_size`."""
    factors = [input_size[1] / source_size[1], input_size[0] / source_size[0]]
    return torch.tensor(factors * 2, device=device)


def crop_and_rescale_instances(image: Tensor, boxes: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Crop a window around each person, scaled so that the person is `height` pixels tall.

    Args:
        image: A batch of one image (1, 3, H, W).
        boxes: The people (N, 4).
        height: Their height in the windows.

    Returns:
        The windows (N, 3, h, w), and the boxes as RoIs (N, 5) in those windows.
    """
    window_height, window_width = (
        WINDOW_SIZE_DIVISIBLE * max(1, round(height * ratio / WINDOW_SIZE_DIVISIBLE))
        for ratio in WINDOW_SIZE_RATIOS
    )
    half_window = boxes.new_tensor([window_width, window_height]) / 2
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    sizes = boxes[:, 2:] - boxes[:, :2]
    scales = (sizes / boxes.new_tensor([window_width, height])).amax(1, keepdim=True)
    window_boxes = torch.cat([centers - half_window * scales, centers + half_window * scales], 1)
    half_sizes = sizes / scales / 2
    person_boxes = torch.cat([half_window - half_sizes, half_window + half_sizes], 1)
    # With an adaptive sampling ratio, RoIAlign averages all the pixels under each output pixel.
    window_size = window_height, window_width
    windows = roi_align(image, boxes_to_rois([window_boxes]), window_size, aligned=True)
    indices = torch.arange(boxes.shape[0], device=boxes.device)[:, None]
    rois = torch.cat([indices, person_boxes], 1)
    return windows.contiguous(memory_format=torch.channels_last), rois
