"""Detections and tracks in the formats of other tools."""

import json
import shutil

import numpy as np
import pytest
import synthetic_video
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import person_search
from person_search import Filter, InputError
from person_search.media.image import read_image, write_image


@pytest.fixture
def sequence(tmp_path):
    """Frames 8 to 11, unpadded. A red block moves 2 px in each, and a green one enters in 10."""
    for number in range(8, 12):
        frame = synthetic_video.draw_frame(synthetic_video.HALL, (number - 8) / 2)
        write_image(tmp_path / f"sequence/img1/{number}.png", frame)
    return tmp_path / "sequence/img1"


def read_mot(path):
    return np.loadtxt(path, delimiter=",", ndmin=2)


def test_coco_results_score_perfectly_in_pycocotools(cli, scenes, tmp_path):
    out, annotations = tmp_path / "results.json", scenes / "test.json"
    arguments = "detect", scenes / "images/test", "--model", "histogram", "--detector", scenes
    assert cli(*arguments, "--out", out, "--annotations", annotations).code == 0

    coco_gt = COCO(annotations)
    for item in coco_gt.dataset["annotations"]:
        item |= {"area": item["bbox"][2] * item["bbox"][3], "iscrowd": 0}
    evaluation = COCOeval(coco_gt, coco_gt.loadRes(str(out)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)
    assert cli(*arguments, "--out", out).code == 0
    assert person_search.load("histogram", detector=out).evaluate(scenes).recall == 1


def test_coco_results_use_ids_of_annotations(blocks_model, sequence, tmp_path):
    images = [{"id": 70, "file_name": "8.png"}, {"id": 71, "file_name": "img1/8.png"}]
    annotations, out = tmp_path / "annotations.json", tmp_path / "out.json"
    annotations.write_text(
        json.dumps({"images": images, "categories": [{"id": 4, "name": "person"}]})
    )

    def save(path):
        person_search.save_detections(blocks_model.detect(path), out, annotations=annotations)

    save(sequence / "8.png")
    [result] = json.loads(out.read_text())
    assert (result["image_id"], result["category_id"], result["bbox"]) == (71, 4, [10, 20, 20, 50])
    with pytest.raises(InputError, match=r"9\.png is not among"):
        save(sequence / "9.png")


def test_coco_results_name_images_and_video_frames(blocks_model, footage, tmp_path):
    out = tmp_path / "out.json"
    person_search.save_detections(blocks_model.detect(footage), out)
    assert {"still", "hall.mp4@0.500"} <= {item["image_id"] for item in json.loads(out.read_text())}
    copy = shutil.copy(footage / "still.png", tmp_path)
    with pytest.raises(InputError, match="would share the image_id 'still'"):
        person_search.save_detections(blocks_model.detect([footage / "still.png", copy]), out)


def test_mot_text_tracks_numbered_images(blocks_model, sequence, tmp_path):
    out = sequence.parent / "det/det.txt"
    person_search.save_detections(blocks_model.detect(sequence), out)

    rows = read_mot(out)
    assert rows[:, :2].tolist() == [[8, 1], [9, 1], [10, 1], [10, 2], [11, 1], [11, 2]]
    assert rows[0, 2:].tolist() == [11, 21, 20, 50, 0.925, -1, -1, -1]
    [people] = person_search.load("histogram", detector=out).find([sequence / "8.png"])
    assert people.boxes.tolist() == [list(synthetic_video.RED_BOX)]


def test_mot_text_uses_frame_rate_of_sequence(blocks_model, sequence, tmp_path):
    for number, left in ((8, 10), (9, 60)):  # too far for 1/25 s, but not for 2 s
        frame = synthetic_video.draw_frame([(synthetic_video.RED, 0, 1, (left, 20))], 0)
        write_image(sequence / f"{number}.png", frame)

    def count_tracks(name):
        frames = blocks_model.detect([sequence / "8.png", sequence / "9.png"])
        person_search.save_detections(frames, tmp_path / name)
        return len(set(read_mot(tmp_path / name)[:, 1]))

    assert count_tracks("default.txt") == 2
    (sequence.parent / "seqinfo.ini").write_text("[Sequence]\nframeRate=0.5\n")
    assert count_tracks("slow.txt") == 1


def test_mot_text_counts_frames_of_variable_rate_video(cli, blocks_model, tmp_path, monkeypatch):
    times = [0, 0.1, 0.2, 1.0, 1.1, 2.5]
    frames = [(time, synthetic_video.draw_frame(synthetic_video.HALL[:1], time)) for time in times]
    video = synthetic_video.write_video(tmp_path / "video.mkv", frames)
    monkeypatch.setattr(person_search, "load", lambda *_, **__: blocks_model)

    for name, options, expected in [("all", (), range(1, 7)), ("some", ("--rate", 1), (1, 4, 6))]:
        assert cli("detect", video, "--out", tmp_path / f"{name}.txt", *options).code == 0
        assert read_mot(tmp_path / f"{name}.txt")[:, :2].tolist() == [[n, 1] for n in expected]
    assert {frame["people"][0]["track_id"] for frame in cli("detect", video, "--json").json} == {0}


def test_save_detections_rejects_invalid_output(blocks_model, footage, tmp_path):
    (tmp_path / "det.txt").write_text("1,-1,5,5,9,9,0.9,-1,-1,-1\n")
    (tmp_path / "other.json").write_text('[{"image_id": 1}]')
    for name, message in [
        ("det.txt", "Refusing to overwrite"),
        ("other.json", "Refusing to overwrite"),
        ("a.csv", r"\.json \(COCO\) or \.txt"),
        ("a.txt", "one video or one directory"),
    ]:
        with pytest.raises(InputError, match=message):
            person_search.save_detections(blocks_model.detect(footage), tmp_path / name)
    assert not (tmp_path / "a.txt").exists()


def test_export_tracks_writes_model_labelled_frames(cli, blocks_model, index_directory, tmp_path):
    out = tmp_path / "labels"
    totals = cli("export-tracks", index_directory, "--out", out, "--json").json

    document = COCO(out / "annotations/instances_default.json").dataset
    assert document["info"]["model_labelled"] is True
    assert totals["tracks"] == len(synthetic_video.HALL + synthetic_video.YARD)
    assert totals["people"] == person_search.inspect(index_directory)["people"]
    dataset = person_search.load_dataset(out)
    for scene in dataset.train + dataset.test:
        assert scene.boxes == pytest.approx(blocks_model.find([scene.path])[0].boxes, abs=1)
        assert (scene.identities == -1).all() == scene.camera.endswith("still.png")
    assert read_image(dataset.train[0].path).shape == (120, 160, 3)
    assert "not an empty directory" in cli("export-tracks", index_directory, "--out", out).err


def test_export_tracks_filters_and_skips_missing_footage(index_directory, tmp_path, caplog):
    (tmp_path / "footage/hall.mp4").unlink()
    totals = person_search.export_tracks(index_directory, tmp_path / "a", Filter(after=2, before=3))
    assert totals == {"frames": 3, "people": 6, "tracks": 2}
    assert "hall.mp4, which is missing" in caplog.text
    with pytest.raises(InputError, match="no people to export"):
        person_search.export_tracks(index_directory, tmp_path / "b", Filter(after=99))


def test_exported_tracks_train_after_correction(index_directory, tiny_config, tmp_path):
    person_search.export_tracks(index_directory, tmp_path / "labels")
    path = tmp_path / "labels/annotations/instances_default.json"
    document = json.loads(path.read_text())
    for annotation in document["annotations"]:  # CVAT exports only the attributes
        if annotation.pop("person_id") == 2:
            annotation["attributes"]["person_id"] = 0
    path.write_text(json.dumps(document))

    dataset = person_search.load_dataset(tmp_path / "labels")
    identities = np.concatenate([scene.identities for scene in dataset.train + dataset.test])
    assert len(set(identities) - {-1}) == 4
    person_search.train(
        tiny_config, tmp_path / "labels", tmp_path / "run", overrides={"train.steps": 2}
    )
    assert person_search.inspect(tmp_path / "run")["problems"] == []
