"""GPU results match CPU results. Where there is a GPU, the other tests use it too."""

import numpy as np
import pytest
import torch

import person_search
from person_search.data.datasets.registry import load_dataset
from person_search.inference.calibration import outputs_match

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def frames(scenes):
    return [scene.path for scene in load_dataset(scenes).test[:8]]


@pytest.fixture(params=["default", "trained"])
def weights(request):
    return "default" if request.param == "default" else request.getfixturevalue("run_directory")


def test_fp32_detections_match_cpu(weights, frames):
    on_cpu, on_gpu = (
        person_search.load(weights, device=device, precision="fp32").find(frames)
        for device in ("cpu", "cuda")
    )
    assert sum(map(len, on_cpu)) > len(frames)
    for expected, actual in zip(on_cpu, on_gpu, strict=True):
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
        np.testing.assert_allclose(actual.embeddings, expected.embeddings, atol=1e-3)


@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16"])
def test_half_precision_detections_match_fp32(weights, frames, precision):
    expected = person_search.load(weights, device="cpu", precision="fp32").find(frames)
    assert outputs_match(expected, person_search.load(weights, precision=precision).find(frames))


def test_index_built_on_gpu_is_searchable_on_cpu(scenes, tmp_path):
    dataset = load_dataset(scenes)
    query, frames = dataset.queries[0], [scene.path for scene in dataset.test]
    person_search.index(frames, tmp_path / "index", person_search.load(device="cuda"))
    on_cpu = person_search.load(tmp_path / "index", device="cpu", precision="fp32")
    from_index, from_frames = (
        on_cpu.search(frames[query.frame], gallery, box=query.box, top=2)
        for gallery in (tmp_path / "index", frames)
    )
    assert [match.similarity for match in from_index] == pytest.approx(
        [match.similarity for match in from_frames], abs=0.02
    )


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_training_converges(
    scratch_config, more_scenes, scenes, tmp_path, precision
):
    person_search.train(scratch_config, more_scenes, tmp_path, precision=precision)
    assert person_search.load(tmp_path).evaluate(scenes).map > 0.5
