"""Real-world variants of input files give the reference file's result, or a clear error."""

import json
import os
import pickle
import shutil
import struct
import time
import zipfile
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file
from scipy.io import savemat

import person_search
from person_search import InputError
from person_search.config.loader import load_recipe
from person_search.data.datasets.base import hash_annotations
from person_search.data.datasets.registry import load_dataset
from person_search.engine.checkpoint import RunDirectory
from person_search.media.image import read_image
from person_search.structures import box_iou

ORIENTATION = 0x0112
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def save_with_orientation(orientation):
    def save(image, path):
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        image.transpose(TRANSPOSES[orientation]).save(
            path, exif=exif, quality=98, lossless=path.suffix == ".webp"
        )

    return save


def save_in_mode(mode):
    return lambda image, path: image.convert(mode).save(
        path, **LOSSLESS_OPTIONS.get(path.suffix.lower(), {})
    )


def save_16_bit(image, path):
    cv2.imwrite(path, np.array(image)[..., ::-1].astype(np.uint16) * 257)


LOSSLESS_OPTIONS = {".jpg": {"quality": 98, "subsampling": 0}, ".webp": {"lossless": True}}
IMAGE_WRITERS = {
    **{f"rotated-{number}.jpg": save_with_orientation(number) for number in TRANSPOSES},
    **{f"rotated.{suffix}": save_with_orientation(6) for suffix in ("png", "webp")},
    "rotated.tif": lambda image, path: image.transpose(TRANSPOSES[6]).save(
        path, tiffinfo={ORIENTATION: 6}
    ),
    **{f"cmyk.{suffix}": save_in_mode("CMYK") for suffix in ("jpg", "tif")},
    **{f"alpha.{suffix}": save_in_mode("RGBA") for suffix in ("png", "webp", "tiff")},
    **{f"16-bit.{suffix}": save_16_bit for suffix in ("png", "tif")},
    **{name: save_in_mode("RGB") for name in ("a.webp", "a.bmp", "UPPER.JPG", "å b/街 ü.PNG")},
}


@pytest.fixture(scope="module")
def default_model():
    return person_search.load()


@pytest.fixture(scope="module")
def reference_image(scenes):
    return Image.open(scenes / "images/test/00000.jpg").convert("RGB")


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_image_variant_gives_reference_detections(default_model, reference_image, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    IMAGE_WRITERS[name](reference_image, path)
    for system_file in ("Thumbs.db", "._x.jpg", ".DS_Store"):
        (tmp_path / system_file).write_bytes(b"\0\5\26\7")

    assert np.abs(read_image(path) - np.array(reference_image, float)).mean() < 2
    displayed = ImageOps.exif_transpose(Image.open(path)).convert(
        "RGB"
    )  # with the same JPEG losses
    [actual], [expected] = (
        default_model.detect(tmp_path, min_score=0.3),
        default_model.find([displayed], min_score=0.8),
    )
    assert len(expected)
    assert (box_iou(expected.boxes[:, None], actual.people.boxes).max(1) > 0.8).all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_8_and_16_bit_grayscale_images_are_equal(reference_image, tmp_path, suffix):
    grey = np.array(reference_image.convert("L"))
    for values in (grey, grey.astype(np.uint16) * 257):
        Image.fromarray(values).save(path := tmp_path / f"grey.{suffix}")
        for source in (path, Image.open(path)):
            assert (read_image(source) == grey[..., None]).all()


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_truncated_jpeg_is_reported_and_skipped(default_model, reference_image, tmp_path, options):
    reference_image.save(complete := tmp_path / "complete.jpg", **options)
    (tmp_path / "truncated.jpg").write_bytes(
        complete.read_bytes()[: complete.stat().st_size * 9 // 10]
    )

    matches = default_model.search(complete, tmp_path, person=1)
    assert matches.skipped == [str(tmp_path / "truncated.jpg")]
    assert {match.source for match in matches} == {str(complete)}


ROWS = "1,1,10,20,30,60,1\n2,1,12,20,30,60,1\n2,2,100,20,30,60,1\n"
TEXT_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
}
TABLE_VARIANTS = TEXT_VARIANTS | {
    "exponents": lambda text: text.replace("100", "1e2"),
    **{
        repr(separator): lambda text, separator=separator: text.replace(",", separator)
        for separator in (";", "\t", " ", ", ")
    },
}


def write_sequence(root, rows, reference_image):
    for directory in ("gt", "img1"):
        (root / directory).mkdir(parents=True)
    for frame in (1, 2):
        reference_image.save(root / f"img1/{frame:06}.jpg")
    (root / "gt/gt.txt").write_bytes(rows.encode())
    return root


def summarize_dataset(root):
    data = load_dataset(root)
    return hash_annotations(data.train), hash_annotations(data.test), len(data.queries)


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_mot_table_variant_reads_as_reference(reference_image, tmp_path, variant):
    actual, expected = (
        write_sequence(tmp_path / name / "seq", rows, reference_image)
        for name, rows in (("variant", TABLE_VARIANTS[variant](ROWS)), ("reference", ROWS))
    )
    assert summarize_dataset(actual) == summarize_dataset(expected)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("", "no pedestrian"), ("1;1;10,5;20;30;60;1", "line 1"), ("frame,id\n" + ROWS, "line 1")],
)
def test_ambiguous_mot_table_is_reported(reference_image, tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_sequence(tmp_path, rows, reference_image))


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_recipe_and_json_variants_read_as_reference(scenes, tmp_path, variant):
    (tmp_path / "r.yaml").write_bytes(
        TEXT_VARIANTS[variant]("base: fast\ntrain:\n  lr: 1e-4\n").encode()
    )
    assert load_recipe(tmp_path / "r.yaml") == load_recipe("fast", {"train.lr": 0.0001})

    for split in ("train.json", "test.json"):
        document = json.loads((scenes / split).read_bytes())
        for annotation in document["annotations"]:
            annotation["person_id"] = (
                f"visitor {annotation['person_id']}" if annotation["person_id"] >= 0 else None
            )
        (tmp_path / split).write_bytes(
            TEXT_VARIANTS[variant](json.dumps(document, indent=1)).encode()
        )
    assert summarize_dataset(tmp_path) == summarize_dataset(scenes)


def test_dataset_is_found_one_directory_deeper(cuhk_mini, crops, scenes, reference_image, tmp_path):
    mot = write_sequence(tmp_path / "mot" / "train" / "seq", ROWS, reference_image).parents[1]
    for index, data in enumerate((cuhk_mini, crops, scenes, mot)):
        shutil.copytree(data, tmp_path / str(index) / "unpacked")
        (tmp_path / str(index) / "__MACOSX").mkdir()
        assert summarize_dataset(tmp_path / str(index)) == summarize_dataset(data)
    shutil.copytree(scenes, tmp_path / "0" / "another")
    with pytest.raises(InputError, match="several datasets: another, unpacked"):
        load_dataset(tmp_path / "0")


def write_huge_png(path):
    Image.new("1", (1, 1)).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def write_sparse_file(path):
    path.touch()
    os.truncate(path, 2**32)


def save_text(source):
    return lambda path: path.write_text(source)


def save_weights_header(model):
    header = json.dumps({"version": 1, "model": model})
    return lambda path: save_file({}, path, {"person_search": header})


YAML_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(25)
)
OVERSIZED_MODEL = load_recipe("fast").model.model_dump(mode="json")
OVERSIZED_MODEL["embedder"]["dim"] = 10**9
OVERSIZED_FILES = [
    ("a.png", write_huge_png, read_image, "pixels"),
    ("a.jpg", write_sparse_file, read_image, "limit"),
    ("a.jpg", os.mkfifo, read_image, "not a file"),
    ("a.json", write_sparse_file, load_dataset, "limit"),
    ("a.json", save_text("[" * 10**5), load_dataset, "Cannot read"),
    ("a.yaml", write_sparse_file, load_recipe, "limit"),
    ("a.yaml", save_text("a: " + "[" * 5000), load_recipe, "nests"),
    ("a.yaml", save_text("a: &a {b: *a}"), load_recipe, "nests"),
    ("a.yaml", save_text(YAML_BOMB), load_recipe, "limit|nests"),
    ("a.yaml", save_text("base: fast\ntrain: {lr: 1}\ntrain: {seed: 1}"), load_recipe, "set twice"),
    ("a.safetensors", save_weights_header(OVERSIZED_MODEL), person_search.load, "8192"),
    ("a.safetensors", save_weights_header(None), person_search.load, "Cannot build the model"),
]


@pytest.mark.parametrize(("name", "write", "read", "message"), OVERSIZED_FILES)
def test_oversized_file_is_rejected_quickly(tmp_path, name, write, read, message):
    write(tmp_path / name)
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)
    assert time.process_time() - start < 3


def test_oversized_results_archive_is_rejected(cuhk_mini, monkeypatch):
    with zipfile.ZipFile(cuhk_mini / "results.npz") as file:
        size = sum(member.file_size for member in file.infolist())
    monkeypatch.setattr("person_search.evaluation.results.MAX_RESULTS_BYTES", size - 1)
    with pytest.raises(InputError, match="limit"):
        person_search.score(cuhk_mini / "results.npz", cuhk_mini)


class PicklePayload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_input_files_cannot_execute_code(cli, tiny_config, run_directory, scenes, tmp_path):
    payload = PicklePayload(tmp_path / "executed")
    torch.save({"model": payload}, tmp_path / "a.pth")
    names = "frames", "frame", "boxes", "scores", "embeddings", "queries"
    np.savez(tmp_path / "a.npz", **dict.fromkeys(names, np.array([payload])))
    (tmp_path / "b.npz").write_bytes(pickle.dumps(payload))
    (tmp_path / "a.yaml").write_text(f"base: !!python/object/apply:os.mkdir [{payload.path}]")
    shutil.copytree(
        run_directory, tmp_path / "run", ignore=shutil.ignore_patterns("*.pt", "*.safetensors")
    )
    shutil.copy(tmp_path / "a.pth", tmp_path / "run/checkpoint.pt")
    data = "--data", scenes
    for command in (
        ("convert", tmp_path / "a.pth", "--out", tmp_path / "m.safetensors"),
        ("detect", scenes, "--model", tmp_path / "a.pth"),
        *(("score", tmp_path / name, *data) for name in ("a.npz", "b.npz")),
        ("train", tmp_path / "a.yaml", *data, "--out", tmp_path / "1"),
        (
            "train",
            tiny_config,
            *data,
            "--out",
            tmp_path / "2",
            "--set",
            f"model.backbone.pretrained={tmp_path}/a.pth",
        ),
    ):
        assert cli(*command).code == 1
    with pytest.raises(InputError, match="damaged"):
        RunDirectory(tmp_path / "run").load_checkpoint()
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["../secret", "/etc/secret", "a\\..\\..\\secret", "C:\\secret"])
def test_annotation_paths_cannot_leave_dataset_root(cuhk_copy, tmp_path, name):
    (coco := tmp_path / "a.json").write_text(
        json.dumps({"images": [{"id": 1, "file_name": name}], "annotations": []})
    )
    (prw := tmp_path / "prw").mkdir()
    savemat(prw / "frame_train.mat", {"img_index_train": np.array([[name]], object)})
    savemat(cuhk_copy / "annotation/pool.mat", {"pool": np.array([[name]], object)})
    for data in (coco, prw, cuhk_copy):
        with pytest.raises(InputError, match="not a path within"):
            load_dataset(data)
