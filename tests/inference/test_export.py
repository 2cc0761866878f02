import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import person_search
from person_search.config.loader import load_recipe
from person_search.inference.onnx_export import export_graphs
from person_search.media.image import read_image, resize_image, write_image
from person_search.models.factory import build_network

BOXES = torch.tensor([[5.0, 8, 30, 70], [10, 2, 75, 170]])
SMALL = {"model.backbone.name": "resnet18", "model.proposals.test_count": 6}
VIT = {"name": "timm/test_vit3", "pretrained": None}


def create_network(recipe, overrides):
    torch.manual_seed(0)
    return person_search.optimize_for_cpu(
        build_network(load_recipe(recipe, overrides).model).eval()
    )


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("fast", {}),
        ("fast", {"model.embedder.kind": "mspn"}),
        ("seqnet", {}),
        ("oim", {"model.backbone.split": "layer3.0"}),
        ("fast", {"model.backbone.name": "timm/test_convnext"}),
        ("fast", {"model.backbone.name": "timm/test_resnet"}),
        ("nae-cpu", {"model.backbone.name": "timm/swin_tiny_patch4_window7_224"}),
    ],
    ids=["pyramid", "mspn", "seqnet", "oim", "convnext", "grouped_resnet", "swin"],
)
def test_joint_graph_matches_torch(recipe, overrides, scenes):
    network = create_network(recipe, SMALL | overrides)
    session = onnxruntime.InferenceSession(export_graphs(network)["model.onnx"])
    for size, boxes, min_score in [
        ((190, 130), BOXES, 0),
        ((97, 301), BOXES[:0], 0),
        ((180, 80), BOXES, 2),
    ]:
        frame = resize_image(read_image(scenes / "images/test/00000.jpg"), *size)
        inputs = {"frame": frame, "query_boxes": boxes.numpy(), "min_score": min_score}

        actual = session.run(None, {name: np.array(x, np.float32) for name, x in inputs.items()})

        with torch.no_grad():
            images = [torch.from_numpy(frame).permute(2, 0, 1)]
            [output] = network(images, scale=1, score_threshold=min_score)
            [queries] = network(images, scale=1, boxes=[boxes])
        assert bool(len(output["boxes"])) == (min_score == 0)
        for array, expected in zip(actual, [*output.values(), queries["embeddings"]], strict=True):
            np.testing.assert_allclose(array, expected, atol=2e-3, rtol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("recipe", "settings", "filename"),
    [
        ("pcb-rpp", {}, "model.onnx"),
        ("bnneck-cpu", {}, "model.onnx"),
        ("bnneck", {"distance": "euclidean"}, "model.onnx"),
        ("fast", {"embed_crops": True, "crop_backbone": VIT}, "crop.onnx"),
    ],
)
def test_crop_graph_matches_torch(recipe, settings, filename):
    overrides = {"model.backbone.name": "resnet18", "model.crops": [64, 32], "model": settings}
    network, crop = create_network(recipe, overrides), torch.rand(3, 64, 32)
    network.embedder.set_phase(len(network.config.embedder.phases) - 1)
    session = onnxruntime.InferenceSession(export_graphs(network)[filename])

    [actual] = session.run(None, {"crop": 255 * crop.permute(1, 2, 0).numpy()})

    [expected] = torch.nn.functional.normalize(network(crops=[crop])).detach()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_example_script_matches_package_without_torch(cli, run_directory, scenes, tmp_path):
    assert cli("export", run_directory, "--out", tmp_path).code == 0
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    query, *gallery = sorted((scenes / "images/test").iterdir())[:4]
    gallery.append(tmp_path / "large.png")
    write_image(gallery[-1], resize_image(read_image(gallery[0]), 700, 1000))
    command = [sys.executable, tmp_path / "search.py", query, "100,120,160,280", *gallery]

    actual = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    model = person_search.load(run_directory, precision="fp32")
    expected = model.search(query, gallery, box=(100, 120, 160, 280))
    assert [match["source"] for match in actual] == [match.source for match in expected] != []
    np.testing.assert_allclose([m["box"] for m in actual], [m.box for m in expected], atol=0.05)
    similarities = [match.similarity for match in expected]
    np.testing.assert_allclose([match["similarity"] for match in actual], similarities, atol=1e-3)


def test_export_does_not_overwrite_other_script(cli, run_directory, tmp_path):
    (tmp_path / "search.py").write_text("user code")
    assert "overwrit" in cli("export", run_directory, "--out", tmp_path).err
    assert (tmp_path / "search.py").read_text() == "user code"
