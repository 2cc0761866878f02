import pytest
import torch

from person_search.models.transform import ImageTransform, crop_and_rescale_instances


@pytest.mark.parametrize("mode", ["area", "torchvision"])
@pytest.mark.parametrize("size", [(37, 50), (120, 170)], ids=["down", "up"])
def test_float_resize_matches_uint8_resize(mode, size):
    transform = ImageTransform([0, 0, 0], [1, 1, 1])
    image = torch.randint(256, (3, 90, 131), dtype=torch.uint8)

    expected, actual = (transform([x], [size], mode) for x in (image, image / 255))

    assert actual.image_sizes == expected.image_sizes == [size]
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=1 / 255, rtol=0)


def test_images_are_normalized_then_zero_padded_to_multiple_of_32():
    batch = ImageTransform([0.5] * 3, [0.25] * 3)([torch.ones(3, 33, 10), torch.ones(3, 5, 70)])

    assert batch.tensors.shape == (2, 3, 64, 96)
    assert batch.tensors[0, :, :33, :10].eq(2).all()
    assert batch.tensors.count_nonzero() == 3 * (33 * 10 + 5 * 70)


def test_crop_batch_matches_crop_list():
    transform, crops = ImageTransform([0.5] * 3, [0.25] * 3), torch.rand(2, 3, 40, 30)
    expected = transform.batch_crops(list(crops), (16, 8))
    torch.testing.assert_close(transform.batch_crops(crops, (16, 8)), expected)


def test_window_holds_person_at_requested_height():
    image = torch.zeros(1, 3, 400, 400)
    image[..., 20:308, 100:196] = 1

    windows, rois = crop_and_rescale_instances(image, torch.tensor([[100.0, 20, 196, 308]]), 96)

    assert rois.tolist() == [[0, 24, 16, 56, 112]]
    expected = torch.zeros(1, 3, 128, 80)
    expected[..., 16:112, 24:56] = 1
    torch.testing.assert_close(windows, expected, atol=1e-4, rtol=0)
