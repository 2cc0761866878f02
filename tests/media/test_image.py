import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from person_search import InputError
from person_search.media.image import count_pages, read_image, write_image

PIXELS = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)


def test_read_image_gives_the_same_pixels_for_every_source_type(tmp_path):
    write_image(tmp_path / "día 1.png", PIXELS)
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    for source in (tmp_path / "día 1.png", Image.fromarray(PIXELS), PIXELS, tensor, tensor / 255):
        assert np.array_equal(read_image(source), PIXELS)


@pytest.mark.parametrize("image_format", ["JPEG", "AVIF", "HEIF"])
def test_read_image_applies_exif_orientation(tmp_path, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / "rotated", image_format, exif=exif.tobytes())
    assert read_image(tmp_path / "rotated").shape == (60, 40, 3)


@pytest.mark.parametrize("fraction", [0, 0.6])
def test_read_image_rejects_truncated_jpeg(tmp_path, fraction):
    write_image(path := tmp_path / "truncated.jpg", PIXELS)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"truncated\.jpg"):
        read_image(path)


@pytest.mark.parametrize(
    "source", [PIXELS[..., 0], PIXELS.astype(float), PIXELS.transpose(2, 0, 1), 7, None, ""]
)
def test_read_image_rejects_invalid_source(source):
    with pytest.raises(InputError, match="Expected"):
        read_image(source)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "white_level"),
    [(np.int32, 255), (np.int32, 65535), (np.int32, 2**31 - 1), (np.uint32, 2**32 - 1), ("f4", 1)],
)
def test_read_image_scales_32_bit_samples(tmp_path, channels, dtype, white_level):
    pixels = PIXELS[..., :channels]
    samples = (pixels[..., ::-1] / 255 * white_level).astype(dtype)
    cv2.imwrite(path := tmp_path / "wide.tif", samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1])

    assert count_pages(path) == 1
    assert np.abs(read_image(path).astype(int) - pixels).max() <= 1
