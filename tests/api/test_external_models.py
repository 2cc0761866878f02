"""Other libraries' models in indexes, calibration and studies."""

import shutil
import time

import numpy as np
import onnx
import pytest
import synthetic_video
from foreign_models import Embedder, export_embedder, export_yolo

import person_search
from person_search import Index, InputError
from person_search.engine.calibration import embed_labelled_identities
from person_search.inference.external_embedders import CALIBRATION_KEY
from person_search.media.image import read_image
from person_search.retrieval.match_threshold import GalleryStatistics, compute_likely_threshold
from person_search.studies.throughput import find_pareto_front
from person_search.web.service import SearchService


@pytest.fixture
def embedder_path(tmp_path):
    return export_embedder(tmp_path / "embedder.onnx")


@pytest.fixture
def yolo_path(tmp_path):
    return export_yolo(tmp_path / "yolo.onnx")


def compute_mean_colors(crops):
    return [crop.mean((0, 1)) for crop in crops]


def detect_blocks(image):
    return synthetic_video.BlockDetector().detect(image, None, 0)


def test_index_keeps_copies_of_onnx_models(cli, embedder_path, yolo_path, footage, tmp_path):
    index, query = tmp_path / "index", footage / "still.png"
    options = "--model", embedder_path, "--normalization", "torchreid", "--detector", yolo_path
    expected = cli("search", query, footage / "yard.mkv", "--json", *options).json["matches"]
    assert cli("index", footage / "yard.mkv", "--out", index, *options).code == 0
    embedder_path.unlink()
    yolo_path.unlink()

    actual = cli("search", query, index, "--json").json["matches"]

    assert actual[0]["box"] == pytest.approx(expected[0]["box"])
    assert actual[0]["similarity"] == pytest.approx(expected[0]["similarity"], abs=1e-3)
    assert cli("index", query, "--out", index, "--json").json["sources"] == 2
    with Index(index) as opened:
        assert SearchService(opened, person_search.load(index))._model.has_detector
    assert "cannot be adapted" in cli("adapt", index, "--out", tmp_path / "a.safetensors").err


def test_index_refuses_other_onnx_models(embedder_path, yolo_path, footage, tmp_path):
    query, index = footage / "still.png", tmp_path / "index"
    options = {"model": embedder_path, "normalization": "torchreid", "detector": yolo_path}
    person_search.index(query, index, person_search.load(**options))
    for change, message in [
        ({"normalization": "unit"}, "another model"),
        ({"model": export_embedder(tmp_path / "other.onnx", Embedder(seed=1))}, "another model"),
        ({"detector": export_yolo(tmp_path / "nms.onnx", "nms")}, "another detector"),
    ]:
        with pytest.raises(InputError, match=message):
            person_search.load(**options | change).search(query, index)


def test_index_of_callables_needs_the_same_callables(footage, tmp_path):
    query, index = footage / "still.png", tmp_path / "index"
    person_search.index(
        query, index, person_search.load(compute_mean_colors, detector=detect_blocks)
    )

    [match] = person_search.load(compute_mean_colors, detector=detect_blocks).search(query, index)

    assert match.box == synthetic_video.RED_BOX
    with pytest.raises(InputError, match="Python callable"):
        person_search.load(index)
    with pytest.raises(InputError, match="another model"):
        person_search.load(lambda crops: np.ones((len(crops), 3))).search(query, index)


def test_index_tells_mot_detection_files_apart(footage, tmp_path):
    frame = shutil.copy(footage / "still.png", tmp_path / "000001.png")

    def index_with(name, left):
        (tmp_path / name).write_text(f"1,-1,{left},20,20,50,0.9")
        model = person_search.load("histogram", detector=tmp_path / name)
        return person_search.index(frame, tmp_path / "index", model)

    assert index_with("first.txt", 10) == index_with("same.txt", 10)
    with pytest.raises(InputError, match="another detector"):
        index_with("other.txt", 40)


def test_calibrate_stores_threshold_and_preprocessing(cli, embedder_path, scenes, tmp_path):
    out = tmp_path / "calibrated.onnx"
    arguments = "calibrate", embedder_path, "--normalization", "boxmot", "--data", scenes
    report = cli(*arguments, "--out", out, "--json").json

    model = person_search.load(out)

    assert (model.threshold, model.impostor_mean) == (report["threshold"], report["impostor_mean"])
    assert 0.3 < model.impostor_mean < model.threshold <= 1
    assert person_search.inspect(out)["normalization"] == "boxmot"
    dataset = person_search.load_dataset(scenes)
    query = dataset.queries[0]
    image, boxes = dataset.test[query.frame].path, [query.box]
    original = person_search.load(embedder_path, normalization="boxmot")
    assert model.embed(image, boxes) == pytest.approx(original.embed(image, boxes))
    matches = person_search.load(out, detector=scenes).search(
        image, image.parent, box=query.box, top=40
    )
    assert (matches[0].likely, matches[-1].likely) == (True, False)
    assert cli(*arguments, "--out", out).code == 0
    assert "Refusing to overwrite" in cli(*arguments, "--out", embedder_path).err
    with pytest.raises(InputError, match="was calibrated with `normalization='boxmot'`"):
        person_search.load(out, normalization="unit")


@pytest.mark.parametrize(
    ("content", "message"), [('{"version": 2}', "Upgrade"), ('{"version": 1}', "corrupt")]
)
def test_invalid_calibration_is_rejected(embedder_path, content, message):
    graph = onnx.load(embedder_path)
    onnx.helper.set_model_props(graph, {CALIBRATION_KEY: content})
    onnx.save(graph, embedder_path)
    with pytest.raises(InputError, match=message):
        person_search.load(embedder_path)


def test_calibrate_sets_impostor_mean_of_callable(more_scenes, tmp_path):
    model = person_search.load(compute_mean_colors)
    report = person_search.calibrate(model, more_scenes)

    groups = embed_labelled_identities(model.embedder, person_search.load_dataset(more_scenes).test)
    pairs = [
        (first @ second.T).ravel() for first in groups for second in groups if first is not second
    ]
    assert model.impostor_mean == pytest.approx(np.concatenate(pairs).mean(), abs=1e-5)
    assert model.threshold == report["threshold"]
    with pytest.raises(InputError, match="needs an ONNX embedder"):
        person_search.calibrate(model, more_scenes, tmp_path / "a.onnx")


def test_calibrate_rejects_few_identities_and_constant_embeddings(scenes, tmp_path):
    small = person_search.generate_scenes(tmp_path, frames=9, people=9)
    with pytest.raises(InputError, match="needs 10 labelled identities"):
        person_search.calibrate(person_search.load("histogram"), small)
    with pytest.raises(InputError, match="the same embedding"):
        person_search.calibrate(person_search.load(lambda crops: np.ones((len(crops), 2))), scenes)


@pytest.mark.parametrize("frame_size", [1, 8])
def test_likely_threshold_is_equivariant_to_impostor_mean(frame_size):
    similarities = np.random.default_rng(0).normal(0.1, 0.1, (10, frame_size))

    def compute_threshold(mean):
        frames = mean + (1 - mean) * similarities
        gallery = GalleryStatistics(300, frames.ravel())
        return compute_likely_threshold(mean + (1 - mean) * 0.5, gallery, list(frames), mean)

    assert compute_threshold(0.6) == pytest.approx(0.6 + 0.4 * compute_threshold(0))


def test_study_gives_each_onnx_embedder_its_normalization(cli, embedder_path, scenes, tmp_path):
    inside = export_embedder(tmp_path / "inside.onnx", Embedder(normalizes=True))
    arguments = "study", "compare", "--data", scenes, "--out", tmp_path / "out", "--crops", "--json"
    arguments += "--model", embedder_path, "--model", "histogram", "--model", inside
    arguments += "--normalization", "torchreid", "--normalization", "fast-reid"

    first, _, last = cli(*arguments).json

    for row, path, name in ((first, embedder_path, "torchreid"), (last, inside, "fast-reid")):
        model = person_search.load(path, normalization=name)
        expected = model.evaluate(scenes, person_search.Protocol(crops=True))
        assert row["map"] == pytest.approx(expected.map)
    assert "one for each of the 2" in cli(*arguments, "--normalization", "unit").err


def test_detectors_study_marks_pareto_front(scenes, tmp_path):
    dataset = person_search.load_dataset(scenes)
    boxes = {read_image(s.path).tobytes(): s.boxes for s in dataset.test}

    def make_detector(name, box_count, seconds):
        def find_people(image):
            time.sleep(seconds)
            selected = boxes[image.tobytes()][:box_count]
            return selected, np.ones(len(selected))

        find_people.__name__ = name
        return find_people

    detectors = [make_detector("fast", 1, 0), make_detector("accurate", 99, 0.1)]
    detectors += [make_detector("dominated", 1, 0.1), "ground-truth"]
    rows = person_search.study("detectors", scenes, tmp_path, "histogram", detectors=detectors)

    assert {row["detector"]: row["pareto_front"] for row in rows} == {
        "fast": True,
        "accurate": True,
        "dominated": False,
        "ground-truth": None,
        "ground truth": None,
    }


def test_find_pareto_front_keeps_ties():
    points = [(1, 9), (5, 5), (5, 5), (5, 4), (4, 4), (9, 1)]
    assert find_pareto_front(points) == [True, True, True, False, False, True]


def test_study_does_not_reuse_output_of_callable(scenes, tmp_path):
    channels = [0, 1, 2]

    def embed(crops):
        return np.array(compute_mean_colors(crops))[:, channels]

    def compute_map():
        return person_search.study("recall", scenes, tmp_path, embed, detectors="ground-truth")[0][
            "map"
        ]

    before = compute_map()
    channels[:] = [0, 0, 0]
    assert compute_map() < before


def test_study_passes_min_height_to_joint_detectors(cli, tiny_config, scenes, tmp_path):
    network = person_search.create_model(tiny_config, identity_count=2)
    path = person_search.save_model(network, tmp_path / "tiny.safetensors")
    arguments = "study", "recall", "--data", scenes, "--out", tmp_path, "--model", "histogram"
    arguments += "--min-height", 200, "--precision", "fp32", "--detector"

    assert "--min-height 200 needs a joint model" in cli(*arguments, "hog").err
    assert cli(*arguments, path).code == 0
    assert "from 200 px" in (tmp_path / "recall.html").read_text()
