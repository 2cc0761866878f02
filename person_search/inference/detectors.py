"""Detectors other than the joint network: HOG, transformers models and precomputed detections."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
import torch
from safetensors import SafetensorError

from person_search.data.datasets import mot
from person_search.data.datasets.base import hash_annotations, xywh_to_xyxy
from person_search.data.datasets.parsing import (
    find_normalized_boxes,
    find_person_ids,
    is_person_name,
    read_mot_rows,
    wrap_parse_errors,
)
from person_search.errors import InputError
from person_search.inference.device import Runtime
from person_search.inference.predictor import Detector
from person_search.models.pretrained import HUB_WEIGHTS, download_from_hub
from person_search.structures import FloatArray, ImageArray, Scene
from person_search.utils.file_io import hash_file

HUB_FILES = ["config.json", "preprocessor_config.json", HUB_WEIGHTS]
HOG_MARGIN = 0.2, 0.1  # fractions of its window's width and height on each side of the person
COCO_RESULTS_FORMAT = "a list of COCO results of people, each with image_id, bbox and score"
EMPTY_DETECTIONS = np.zeros((0, 4), np.float32), np.zeros(0, np.float32)

type BoxesAndScores = tuple[FloatArray, FloatArray]  # (N, 4) and (N,)


class HogDetector(Detector):
    """OpenCV's people detector (Dalal and Triggs, 2005). It needs people about 100 px tall."""

    fingerprint = f"hog {cv2.__version__}"
    probabilities = False

    def __init__(self) -> None:
        if not hasattr(cv2, "HOGDescriptor"):
            raise InputError(
                "This build of OpenCV has no HOG detector. Run: pip install --force-reinstall "
                "--no-deps opencv-contrib-python-headless"
            )
        self.hog = cv2.HOGDescriptor()
        self.hog.setSVMDetector(np.asarray(self.hog.getDefaultPeopleDetector()))

    def detect(self, frame: ImageArray, path: Path | None, min_score: float) -> BoxesAndScores:
        window_fits = (np.array(frame.shape[1::-1]) >= self.hog.winSize).all()
        windows, margins = (
            self.hog.detectMultiScale(frame, winStride=(8, 8)) if window_fits else ((), ())
        )
        boxes = xywh_to_xyxy(windows)
        inset = (boxes[:, 2:] - boxes[:, :2]) * np.array(HOG_MARGIN, np.float32)
        scores = 1 / (1 + np.exp(-np.array(margins, np.float32).reshape(-1)))
        return boxes + np.hstack([inset, -inset]), scores


class HubDetector(Detector):
    """A transformers object detector with a person class, by its hub name or its directory."""

    def __init__(self, name: str, runtime: Runtime) -> None:
        try:
            from transformers import AutoImageProcessor, AutoModelForObjectDetection, logging
        except ImportError as error:
            raise InputError(
                f"`detector={name!r}` is not a file, so it is treated as a hub detector. For "
                "those, run: pip install 'person_search[hub]'"
            ) from error
        logging.set_verbosity_error()  # it would list DETR's unused batch norm counters
        # Given a name rather than a directory, transformers would query the hub on every run.
        directory = Path(name)
        if not directory.is_dir():
            directory = download_from_hub(name, HUB_FILES, "Check the name and the connection.")
        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        try:
            self.processor = AutoImageProcessor.from_pretrained(directory, **options)
            model = AutoModelForObjectDetection.from_pretrained(directory, **options)
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{directory} does not hold a complete transformers object detector "
                f"({type(error).__name__}). Check `detector={name!r}`."
            ) from error
        labels = model.config.id2label
        self.person_labels = [label for label, text in labels.items() if is_person_name(text)]
        if not self.person_labels:
            raise InputError(
                f"`detector={name!r}` has no class named 'person'. Its classes are: "
                f"{', '.join(labels.values())}."
            )
        self.model = model.eval().to(runtime.device)
        self.runtime = runtime
        checksum = sum(weight.detach().double().abs().sum().item() for weight in model.parameters())
        self.fingerprint = f"{name} {checksum:.9g}"

    @torch.inference_mode()
    def detect(self, frame: ImageArray, path: Path | None, min_score: float) -> BoxesAndScores:
        size = dict(self.processor.size)
        # Upscaling costs time and adds no detail, so only large frames are resized.
        is_small = min(frame.shape[:2]) <= (size.get("shortest_edge") or 0)
        is_small &= max(frame.shape[:2]) <= (size.get("longest_edge") or 0)
        inputs = self.processor(
            frame, do_resize=not is_small, input_data_format="channels_last", return_tensors="pt"
        )
        with self.runtime.autocast():
            outputs = self.model(**inputs.to(self.runtime.device))
        outputs.pred_boxes = outputs.pred_boxes.float()
        [detections] = self.processor.post_process_object_detection(outputs, 0, [frame.shape[:2]])
        is_person = np.isin(detections["labels"].numpy(force=True), self.person_labels)
        boxes, scores = (detections[key].float().numpy(force=True) for key in ("boxes", "scores"))
        return boxes[is_person], scores[is_person]


class PrecomputedDetector(Detector):
    """Looks up boxes and scores by resolved image path. Subclasses load them in `bind_images`."""

    def __init__(
        self,
        fingerprint: str,
        frames: Mapping[Path, BoxesAndScores] | None = None,
        probabilities: bool = True,
    ) -> None:
        self.fingerprint = fingerprint
        self.frames = frames or {}
        self.probabilities = probabilities

    def bind_images(self, paths: Sequence[Path], scenes: Sequence[Scene] = ()) -> Detector:
        """Return a detector for the images at `paths`. `scenes` are their annotations, if any."""
        return self

    def detect(self, frame: ImageArray, path: Path | None, min_score: float) -> BoxesAndScores:
        if path is None or path.resolve() not in self.frames:
            source = path or "a video or an image in memory"
            raise InputError(
                f"The detector has no precomputed boxes for {source}. Pass only the files that it "
                "covers, and select any other query with `box`."
            )
        return self.frames[path.resolve()]


class GroundTruth(PrecomputedDetector):
    """The annotated boxes of `scenes`, or by default those of the dataset being evaluated."""

    def __init__(self, scenes: Sequence[Scene] = ()) -> None:
        frames = {
            scene.path.resolve(): (scene.boxes, np.ones(len(scene.boxes), np.float32))
            for scene in scenes
        }
        super().__init__(f"ground truth {hash_annotations(scenes)[:16]}", frames)

    def bind_images(self, paths: Sequence[Path], scenes: Sequence[Scene] = ()) -> Detector:
        if not (self.frames or scenes):
            raise InputError(
                "`detector='ground-truth'` requires `data`. Pass the dataset's directory as "
                "`detector` instead."
            )
        return self if self.frames else GroundTruth(scenes)


class CocoResults(PrecomputedDetector):
    """A COCO results file. `image_id` is the dataset's id, or a file's name, stem or number."""

    def __init__(self, path: Path) -> None:
        super().__init__(hash_file(path))
        self.path = path
        with wrap_parse_errors(path, COCO_RESULTS_FORMAT):
            results = json.loads(path.read_bytes())
            self.categories = {}
            self.image_names = {}
            if isinstance(results, dict):  # a whole COCO document, whose annotations have scores
                self.categories = {
                    category["id"]: category["name"] for category in results.get("categories", [])
                }
                self.image_names = {
                    image["id"]: image.get("file_name") for image in results.get("images", [])
                }
                results = results["annotations"]
            self.results = list(results)

    def bind_images(self, paths: Sequence[Path], scenes: Sequence[Scene] = ()) -> Detector:
        with wrap_parse_errors(self.path, COCO_RESULTS_FORMAT):
            category_ids = self._find_person_ids(scenes[0].categories if scenes else {})
            results = [item for item in self.results if item.get("category_id") in category_ids]
            table = _DetectionTable.from_rows(
                self.path,
                [self.image_names.get(item["image_id"]) or item["image_id"] for item in results],
                [[*item["bbox"], item["score"]] for item in results],
            )
        scenes_by_path = {scene.path: scene for scene in scenes}
        keys = {path.resolve(): table.find_key(path, scenes_by_path.get(path)) for path in paths}
        if not (matched_keys := [key for key in keys.values() if key in table.frames]):
            raise InputError(
                f"No image_id in {self.path}, such as {next(iter(table.frames))}, matches any of "
                "these images. Use their file names as the ids."
            )
        if len(set(matched_keys)) < len(matched_keys):
            raise InputError(f"Two images share an image_id in {self.path}. Pass one directory.")
        frames = {path: table.frames.get(key, EMPTY_DETECTIONS) for path, key in keys.items()}
        return PrecomputedDetector(self.fingerprint, frames, table.probabilities)

    def _find_person_ids(self, dataset_categories: Mapping[Any, object]) -> set[Any]:
        """Return the person category ids: by name if all ids have one, or else by convention."""
        used_ids = {item.get("category_id") for item in self.results}
        for categories in (self.categories, dataset_categories):
            if used_ids and used_ids <= categories.keys():
                return find_person_ids(categories, among=used_ids)
        if len(used_ids) <= 1:
            return used_ids
        # People are 1 in COCO's numbering, and 0 in YOLO's. The dataset must not contradict that.
        named_ids = {id_ for id_ in used_ids if is_person_name(dataset_categories.get(id_))}
        person_id = 0 if 0 in used_ids else 1
        if named_ids == {person_id} or (not named_ids and person_id == 1 and 1 in used_ids):
            return {person_id}
        raise InputError(
            f"Cannot tell which category in {self.path} is people: "
            f"{', '.join(sorted(map(str, used_ids)))}. Remove the other categories' detections."
        )


class MotDetections(PrecomputedDetector):
    """One MOTChallenge det.txt or, with no `path`, det/det.txt of each frame's sequence."""

    def __init__(self, path: Path | None = None) -> None:
        super().__init__(hash_file(path) if path else "mot-public")
        self.path = path and path.resolve()

    def bind_images(self, paths: Sequence[Path], scenes: Sequence[Scene] = ()) -> Detector:
        directories = {path.absolute().parent for path in paths if mot.is_frame_name(path)}
        files = self._find_files(directories)
        tables = {directory: _read_mot_detections(file) for directory, file in files.items()}
        frames = {
            path.resolve(): table.frames.get(str(number), EMPTY_DETECTIONS)
            for directory, table in tables.items()
            for number, path in mot.list_frames(directory).items()
        }
        fingerprint = " ".join(hash_file(file) for file in sorted(files.values()))
        probabilities = all(table.probabilities for table in tables.values())
        return PrecomputedDetector(fingerprint, frames, probabilities)

    def _find_files(self, directories: set[Path]) -> dict[Path, Path]:
        """Map each directory of frames to its detections file."""
        if self.path is None:
            return {directory: directory.parent / "det/det.txt" for directory in directories}
        expected = self.path.parent.parent / "img1"
        actual = {directory.resolve() for directory in directories}
        if len(directories) > 1 or (expected.is_dir() and actual != {expected.resolve()}):
            raise InputError(
                f"{self.path} covers one sequence, and these frames are not all from it. For each "
                "sequence's own det/det.txt, pass `detector='mot-public'`."
            )
        return dict.fromkeys(directories, self.path)


class _DetectionTable(NamedTuple):
    """The detections in a file, by normalised image key."""

    frames: Mapping[str, BoxesAndScores]
    probabilities: bool

    @classmethod
    def from_rows(
        cls, path: Path, keys: Sequence[object], rows: list[list[float]], origin: int = 0
    ) -> Self:
        """Group `rows` of x, y, w, h, score by their `keys`.

        Scores that are not probabilities are replaced by their ranks, scaled to (0.5, 1].
        """
        if not rows:
            raise ValueError("it has no detections")
        table = np.array(rows, np.float32).reshape(len(rows), 5)
        boxes, scores = xywh_to_xyxy(table[:, :4], origin), table[:, 4]
        if not np.isfinite(scores).all():
            raise ValueError("a score is not a finite number")
        if error := next(find_normalized_boxes(path, table[:, :4]), None):
            raise InputError(error)
        probabilities = bool(scores.min() >= 0 and 0 < scores.max() <= 1)
        if not probabilities:
            ranks = np.sort(scores).searchsorted(scores, side="right")
            scores = (0.5 + ranks / (2 * len(scores))).astype(np.float32)
        groups = defaultdict(list)
        for row, key in enumerate(keys):
            groups[_normalize_key(key)].append(row)
        frames = {key: (boxes[group], scores[group]) for key, group in groups.items()}
        return cls(frames, probabilities)

    def find_key(self, path: Path, scene: Scene | None) -> str:
        """Return the image's name if that is a key, or else its COCO id or its file stem."""
        if scene and scene.name in self.frames:
            return scene.name
        if path.name in self.frames:
            return path.name
        return _normalize_key(scene.image_id if scene and scene.image_id is not None else path.stem)


def _normalize_key(key: object) -> str:
    """Return an image id, number or stem in a form in which 7, "7" and "000007" are equal."""
    text = str(key)
    return str(int(text)) if text.isdecimal() else text


def _read_mot_detections(path: Path) -> _DetectionTable:
    with wrap_parse_errors(path, "lines of frame, id, x, y, w, h, score"):
        rows = list(read_mot_rows(path, 7))
        keys = [round(row[0]) for row in rows]
        return _DetectionTable.from_rows(path, keys, [row[2:7] for row in rows], mot.ORIGIN)
