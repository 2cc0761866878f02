"""Image decoding, resizing, cropping and encoding."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo
from pillow_heif import register_heif_opener

from person_search.config.options import MAX_PIXELS
from person_search.errors import InputError, check_file_size
from person_search.structures import ImageArray
from person_search.utils.file_io import GENERATOR, atomic_write, write_output

if TYPE_CHECKING:
    from torch import Tensor

type ImageSource = str | os.PathLike[str] | Image.Image | ImageArray | Tensor
type Images = ImageSource | Iterable[ImageSource]

register_heif_opener(thumbnails=False)

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
# OpenCV decodes these faster than Pillow does.
OPENCV_FORMATS = "JPEG", "PNG", "BMP", "TIFF", "WEBP"
# Not every Pillow plug-in: EPS runs Ghostscript, and several accept files without a signature.
FORMATS = (
    *OPENCV_FORMATS,
    *("GIF", "AVIF", "HEIF", "JPEG2000", "PPM", "PSD", "QOI", "SGI", "SUN", "DDS", "PCX"),
)
# Their further images are layers, previews or gain maps of the first.
SINGLE_PAGE_FORMATS = "MPO", "PSD"
TIFF_SIGNATURES = b"II*\0", b"MM\0*"
# 32-bit and floating-point files do not state a white level. The first that fits is assumed.
WHITE_LEVELS = 1, 255, 2**16 - 1, 2**24 - 1, 2**31 - 1, 2**32 - 1
JPEG_BOUNDARY = re.compile(rb"\xff\xd9\x00*(?=\xff\xd8\xff)")
MOTION_JPEG_PROBE_BYTES = 2**23
MAX_IMAGE_BYTES = 2**30
DEFAULT_FRAME_DURATION_MS = 100  # what browsers use for an animation frame of duration 0


def read_image(source: ImageSource) -> ImageArray:
    """Return an image as RGB pixels, with its EXIF orientation applied.

    Args:
        source: A path, a PIL image, an array (H, W, 3) or a tensor (3, H, W). Arrays and tensors
            hold uint8, or floats from 0 to 1. A multi-page file gives its first page.

    Returns:
        A uint8 array (H, W, 3).
    """
    if path := get_image_path(source):
        return decode_image(_read_bytes(path), path)
    if isinstance(source, Image.Image):
        return _convert_to_rgb(source)
    image: Any = source
    array = image if isinstance(image, np.ndarray) else image.movedim(0, -1).numpy(force=True)
    if array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InputError(
            "Expected an RGB array of shape (height, width, 3) or a tensor of shape "
            f"(3, height, width), got shape {tuple(image.shape)}."
        )
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise InputError(
            f"Expected an image of uint8, or of floats from 0 to 1, got dtype {array.dtype} with "
            f"values from {array.min()} to {array.max()}."
        )
    return np.ascontiguousarray(array)


def get_image_path(source: ImageSource) -> Path | None:
    """Return the path of `source`, or None for an image in memory."""
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source):
            raise InputError("Expected a path, got an empty string.")
        return Path(source)
    if isinstance(source, Image.Image | np.ndarray) or hasattr(source, "movedim"):
        return None
    raise InputError(
        "Expected an image as a path, a PIL image, an array or a tensor, got "
        f"{type(source).__name__}."
    )


def decode_image(content: bytes, name: object, max_pixels: int = MAX_PIXELS) -> ImageArray:
    """Decode the first page of an encoded image to RGB pixels (H, W, 3).

    Args:
        content: The encoded image. Its format is detected from these bytes.
        name: What error messages call the image.
        max_pixels: Larger images are refused before they are decoded.
    """
    with _wrap_decode_errors(name, max_pixels):
        try:
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        except UnidentifiedImageError:
            if not content.startswith(TIFF_SIGNATURES):
                raise
            return next(_decode_wide_tiff(content, max_pixels))
        _check_pixel_count(image.width * image.height, max_pixels)
        if image.format not in (*OPENCV_FORMATS, "MPO") or image.mode in ("I", "F"):
            return _convert_to_rgb(image)
        # Unlike imread, imdecode rejects a truncated JPEG.
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
        if pixels is None:
            raise ValueError
        return np.asarray(pixels, np.uint8)


def count_pages(path: Path) -> int:
    """Return the number of pages or animation frames in a file, or 0 if it is not an image."""
    with _wrap_decode_errors(path), path.open("rb") as file:
        try:
            image = Image.open(file, formats=FORMATS)
        except UnidentifiedImageError:
            file.seek(0)
            if file.read(4) not in TIFF_SIGNATURES:
                return 0
            return len(_read_tiff_pixel_counts(_read_bytes(path)))
        if image.format == "JPEG" and _is_motion_jpeg(file, image.size):
            return 0
        return 1 if image.format in SINGLE_PAGE_FORMATS else getattr(image, "n_frames", 1)


def iter_pages(path: Path) -> Iterator[tuple[float, ImageArray]]:
    """Yield the time and the RGB pixels (H, W, 3) of every page of a multi-page image.

    The time is in seconds for an animation, and is the zero-based page number otherwise.
    """
    content = _read_bytes(path)
    with _wrap_decode_errors(path):
        try:
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        except UnidentifiedImageError:
            for number, pixels in enumerate(_decode_wide_tiff(content, MAX_PIXELS)):
                yield float(number), pixels
            return
        time_ms = 0
        for page in ImageSequence.Iterator(image):
            _check_pixel_count(page.width * page.height, MAX_PIXELS)
            yield time_ms / 1000, _convert_to_rgb(page)
            time_ms += page.info.get("duration", 1000) or DEFAULT_FRAME_DURATION_MS


def list_files(directory: Path) -> list[Path]:
    """Return the sorted paths below `directory` that have an image suffix and are not hidden."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and not path.is_dir()
    )


def resize_image(
    pixels: ImageArray, height: int, width: int, *, average: bool = True
) -> ImageArray:
    """Resize `pixels` (H, W, 3). With `average`, downscaling is antialiased by area averaging."""
    method = cv2.INTER_AREA if average and height < len(pixels) else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=method), np.uint8)


def crop_image(pixels: ImageArray, box: Iterable[float]) -> ImageArray:
    """Return the view of `pixels` (H, W, 3) inside `box` (x1, y1, x2, y2), at least 1 x 1."""
    height, width = pixels.shape[:2]
    left, top, right, bottom = (round(float(coordinate)) for coordinate in box)
    left, top = min(max(left, 0), width - 1), min(max(top, 0), height - 1)
    return pixels[top : max(bottom, top + 1), left : max(right, left + 1)]


def encode_jpeg(pixels: ImageArray, quality: int = 88) -> bytes:
    """Encode `pixels` (H, W, 3) as a JPEG."""
    return _encode_image(pixels, ".jpg", quality=quality)


def write_image(path: Path, pixels: ImageArray) -> None:
    """Write `pixels` (H, W, 3) atomically, in the format that the suffix of `path` names."""
    with atomic_write(path) as file:
        file.write(_encode_image(pixels, path.suffix, quality=92))


def write_report_image(path: Path, pixels: ImageArray, inputs: Iterable[Path] = ()) -> None:
    """Write an image that is marked as a report, and so is never searched as footage.

    Args:
        path: The output path. Only an earlier report image is replaced.
        pixels: RGB pixels (H, W, 3).
        inputs: Files that must not be replaced.
    """
    suffix = path.suffix.lower()
    if suffix not in IMAGE_SUFFIXES:
        raise InputError(f"Expected a path ending in one of {sorted(IMAGE_SUFFIXES)}, got {path}.")
    png_info = PngInfo()
    png_info.add_text("Software", GENERATOR)
    # Each encoder takes the one of these metadata options that its format has.
    metadata = {"comment": GENERATOR, "pnginfo": png_info, "software": GENERATOR}
    if suffix == ".webp":
        metadata = {"xmp": GENERATOR.encode()}
    content = _encode_image(pixels, suffix, quality=92, **metadata)
    if suffix == ".bmp":  # it has no metadata, and decoders ignore trailing bytes
        content += GENERATOR.encode()
    write_output(path, content, inputs=inputs)


def _encode_image(pixels: ImageArray, suffix: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, Image.registered_extensions()[suffix.lower()], **options)
    return buffer.getvalue()


def _read_bytes(path: Path) -> bytes:
    try:
        check_file_size(path, MAX_IMAGE_BYTES)
        if not path.is_file():  # a device or a pipe may never reach end of file
            raise InputError(f"Cannot read the image {path}: it is not a file.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}.") from error


@contextmanager
def _wrap_decode_errors(name: object, max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"The image {name} is too large. Resize it to at most {max_pixels:,} pixels."
        ) from error
    except UnidentifiedImageError as error:
        raise InputError(f"Cannot read {name}: it is not an image in a known format.") from error
    except Exception as error:  # Pillow's parsers raise many types on malformed data
        reason = getattr(error, "strerror", None) or "it is damaged or truncated"
        raise InputError(f"Cannot read the image {name}: {reason}.") from error


def _is_motion_jpeg(file: BinaryIO, size: tuple[int, int]) -> bool:
    """Return whether two more JPEGs follow the first, of its `size`, unlike depth or gain maps."""
    file.seek(0)
    content = file.read(MOTION_JPEG_PROBE_BYTES)
    starts = [boundary.end() for boundary in islice(JPEG_BOUNDARY.finditer(content), 2)]
    try:
        sizes = [Image.open(io.BytesIO(content[start:]), formats=["JPEG"]).size for start in starts]
    except OSError:
        return False
    return sizes == [size, size]


def _check_pixel_count(pixel_count: int, max_pixels: int) -> None:
    if pixel_count > max_pixels:
        raise Image.DecompressionBombError


def _convert_to_rgb(image: Image.Image) -> ImageArray:
    is_unsigned = getattr(image, "tag_v2", {}).get(TiffImagePlugin.SAMPLEFORMAT, (1,)) == (1,)
    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion clips samples above 255 to white.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        samples = np.array(image)
        if image.mode == "I" and is_unsigned:  # Pillow holds uint32 samples as int32
            samples = samples.view(np.uint32)
        image = Image.fromarray(_scale_to_uint8(samples))
    return np.array(image.convert("RGB"))


def _scale_to_uint8(samples: NDArray[Any]) -> ImageArray:
    samples = np.nan_to_num(samples, posinf=0).clip(min=0)
    peak = float(samples.max())
    # Resampled floats overshoot their white level slightly.
    tolerance = 2 if samples.dtype.kind == "f" else 1
    white_level = next((level for level in WHITE_LEVELS if peak <= tolerance * level), peak)
    return np.asarray((samples * (255 / white_level)).round().clip(max=255), np.uint8)


def _read_tiff_pixel_counts(content: bytes) -> list[int]:
    """Return the pixel count of each page, from the TIFF's image file directories."""
    file = io.BytesIO(content)
    directory = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
    pixel_counts: dict[int, int] = {}  # by offset, so that a cyclic chain ends
    while (offset := directory.next) and offset not in pixel_counts:
        file.seek(offset)
        directory.load(file)
        width, height = TiffImagePlugin.IMAGEWIDTH, TiffImagePlugin.IMAGELENGTH
        pixel_counts[offset] = directory[width] * directory[height]
    return list(pixel_counts.values())


def _decode_wide_tiff(content: bytes, max_pixels: int) -> Iterator[ImageArray]:
    """Yield the pages of a TIFF for which Pillow has no mode, such as 32-bit RGB."""
    buffer = np.frombuffer(content, np.uint8)
    for number, pixel_count in enumerate(_read_tiff_pixel_counts(content)):
        _check_pixel_count(pixel_count, max_pixels)
        [samples] = cv2.imdecodemulti(buffer, cv2.IMREAD_UNCHANGED, range=(number, number + 1))[1]
        pixels = _scale_to_uint8(np.atleast_3d(samples)[..., :3])
        yield np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)
