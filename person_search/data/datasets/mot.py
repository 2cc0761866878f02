"""MOTChallenge sequences, including CVAT's MOT export."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from person_search.data.datasets.base import (
    PersonSearchDataset,
    group_boxes_by_identity,
    make_scene,
    xywh_to_xyxy,
)
from person_search.data.datasets.parsing import (
    find_normalized_boxes,
    find_person_ids,
    find_size_mismatches,
    normalize_name,
    read_mot_rows,
    wrap_parse_errors,
)
from person_search.data.splits import sample_queries, split_by_identity
from person_search.errors import InputError
from person_search.media.image import list_files, read_image
from person_search.structures import (
    UNLABELLED,
    FloatArray,
    IgnoreKind,
    Query,
    Scene,
    box_area,
    clip_boxes,
)

FORMAT = "MOTChallenge"
ORIGIN = 1  # the coordinate of the first pixel
PEDESTRIAN_CLASSES = {1, -1}  # -1: the class is not filled in
DISTRACTOR_CLASSES = {"person_on_vehicle": 2, "static_person": 7, "distractor": 8, "reflection": 12}
MOT20_DISTRACTOR_CLASS = 6  # non-motorised vehicle
TARGET = -1  # the kind of a row that is not an ignore region


def matches_layout(root: Path) -> bool:
    return bool(_find_sequences(root))


def load_dataset(root: Path) -> PersonSearchDataset:
    reader = _MotReader(_drop_detector_copies(_find_sequences(root)), ORIGIN)
    # Hidden boxes take part in the split, so that all of a test person's frames are test frames.
    full_train, full_test = split_by_identity(reader.full_scenes)
    train, test = (
        [reader.scenes[scene.name] for scene in split] for split in (full_train, full_test)
    )
    queries = _replace_hidden_queries(sample_queries(full_train, full_test), test)
    return PersonSearchDataset(root, FORMAT, train, test, queries, errors=reader.errors)


def load_v1_dataset(root: Path) -> PersonSearchDataset:
    """Return the annotations that a version-1 run was trained on, so that it can be resumed.

    Their coordinates are not shifted, hidden boxes are targets, and there are no ignore regions.
    """
    train, test = split_by_identity(_MotReader(_find_sequences(root), origin=0).full_scenes)
    return PersonSearchDataset(root, FORMAT, train, test, sample_queries(train, test))


def is_frame_name(path: Path) -> bool:
    return bool(re.fullmatch(r"(frame_)?\d+", path.stem))


def list_frames(image_directory: Path) -> dict[int, Path]:
    """Map frame numbers to a sequence's images: 000001.jpg, or CVAT's frame_000000.PNG, is 1."""
    paths = list(filter(is_frame_name, list_files(image_directory)))
    if frames := {int(path.stem): path for path in paths if path.stem.isdecimal()}:
        return frames
    frames = {int(path.stem.removeprefix("frame_")): path for path in paths}
    offset = int(min(frames, default=0) != 1)  # ffmpeg writes such names too, starting from 1
    return {number + offset: path for number, path in frames.items()}


def read_frame_rate(path: Path) -> float | None:
    """Return the frames per second in a seqinfo.ini, if it exists and has them."""
    return _read_setting(path, b"frameRate")


class _MotReader:
    """Reads the sequence directories of one dataset.

    Attributes:
        scenes: Each frame by name, with its visible targets and its ignore regions.
        full_scenes: Each frame with all its pedestrians, including hidden ones.
    """

    def __init__(self, sequences: list[Path], origin: int) -> None:
        self.origin = origin
        # Track ids restart in each sequence.
        self.identities: dict[tuple[Path, float], int] = defaultdict(count().__next__)
        self.scenes: dict[str, Scene] = {}
        self.full_scenes: list[Scene] = []
        self.errors: list[str] = []
        for directory in sequences:
            self._read_sequence(directory)

    def _read_sequence(self, directory: Path) -> None:
        gt_path = directory / "gt" / "gt.txt"
        rows, frames = _read_ground_truth(gt_path), list_frames(directory / "img1")
        if not frames:
            raise InputError(
                f"{directory / 'img1'} contains no frames. Expected names such as 000001.jpg or "
                "frame_000000.png."
            )
        is_pedestrian = rows[:, 6] != IgnoreKind.DISTRACTOR
        if missing := set(rows[is_pedestrian, 0].astype(int).tolist()) - set(frames):
            raise InputError(
                f"gt.txt has boxes in {len(missing)} frames that are not in {directory / 'img1'}, "
                f"such as frame {min(missing)}. Add the frames or remove their rows."
            )
        first_frame = frames[min(frames)]
        height, width = read_image(first_frame).shape[:2]
        self.errors += find_normalized_boxes(gt_path, rows[:, 2:6])
        if stated_size := _read_stated_size(directory / "seqinfo.ini"):
            self.errors += find_size_mismatches(
                directory / "seqinfo.ini", {first_frame: stated_size}
            )

        camera = directory.absolute().name
        for number, path in sorted(frames.items()):
            frame_rows = rows[rows[:, 0] == number]
            boxes = clip_boxes(xywh_to_xyxy(frame_rows[:, 2:6], self.origin), height, width)
            kinds = frame_rows[:, 6].astype(np.int64)
            is_pedestrian = kinds != IgnoreKind.DISTRACTOR
            identities = np.full(len(boxes), UNLABELLED)
            for row in np.flatnonzero(is_pedestrian & (frame_rows[:, 1] >= 0)):
                identities[row] = self.identities[directory, frame_rows[row, 1]]
            name = f"{camera}/img1/{path.name}"
            self.full_scenes.append(
                make_scene(name, path, boxes[is_pedestrian], identities[is_pedestrian], camera)
            )
            is_target = kinds == TARGET
            is_ignored = ~is_target & (box_area(boxes) > 0)
            scene = make_scene(name, path, boxes[is_target], identities[is_target], camera)
            self.scenes[name] = replace(
                scene, ignore_boxes=boxes[is_ignored], ignore_kinds=kinds[is_ignored]
            )


def _find_sequences(root: Path) -> list[Path]:
    """Return the sequence directories. A download's `test` directory has no ground truth."""
    for prefix in ("", "*/", "train/*/"):
        if markers := [*root.glob(f"{prefix}img1"), *root.glob(f"{prefix}gt/")]:
            return sorted({marker.parent for marker in markers})
    return []


def _drop_detector_copies(sequences: list[Path]) -> list[Path]:
    """Keep one of MOT17's three copies of each sequence, so that no test frame is trained on."""
    unique: dict[str, Path] = {}
    for directory in sequences:
        unique.setdefault(re.sub(r"-(DPM|FRCNN|SDP)$", "", directory.name), directory)
    return list(unique.values())


def _read_classes(labels_path: Path) -> tuple[set[int], set[int]]:
    """Return the pedestrian and distractor class ids, from `labels_path` if it exists."""
    if not labels_path.exists():
        distractors = set(DISTRACTOR_CLASSES.values())
        if labels_path.absolute().parents[1].name.startswith("MOT20"):
            distractors.add(MOT20_DISTRACTOR_CLASS)
        return PEDESTRIAN_CLASSES, distractors
    with wrap_parse_errors(labels_path, "one class name on each line, in the order of their ids"):
        lines = labels_path.read_text(encoding="utf-8-sig").strip().splitlines()
        names = dict(enumerate(lines, start=1))
        return find_person_ids(names), {
            id_ for id_, name in names.items() if normalize_name(name) in DISTRACTOR_CLASSES
        }


def _read_ground_truth(path: Path) -> FloatArray:
    """Return rows (N, 7) of frame, id, x, y, w, h and kind, which is TARGET or an `IgnoreKind`."""
    labels_path = path.with_name("labels.txt")
    pedestrian_classes, distractor_classes = _read_classes(labels_path)
    has_labels = labels_path.exists()
    rows = []
    with wrap_parse_errors(path, "comma-separated lines of frame, id, x, y, w, h, flag"):
        for row in read_mot_rows(path, 6):
            has_class = len(row) in (8, 9)  # MOT15's last three of ten are world coordinates
            is_flagged = len(row) > 6 and row[6] == 0
            if has_class and row[7] in distractor_classes:
                rows.append([*row[:6], IgnoreKind.DISTRACTOR])
            elif has_class and row[7] not in pedestrian_classes:
                continue
            elif not is_flagged:
                is_hidden = len(row) == 9 and row[8] == 0
                rows.append([*row[:6], IgnoreKind.HIDDEN if is_hidden else TARGET])
            elif has_labels:  # CVAT's "ignored" attribute. The benchmark drops flagged rows.
                rows.append([*row[:6], IgnoreKind.DISTRACTOR])
        table = np.array(rows).reshape(-1, 7)
        kinds = table[:, 6]
        if TARGET not in kinds:  # a visibility of 0 throughout means that it was not annotated
            kinds[kinds == IgnoreKind.HIDDEN] = TARGET
        if TARGET not in kinds:
            raise ValueError("it marks no pedestrian")
    return table


def _read_stated_size(path: Path) -> tuple[float, float] | None:
    """Return the (width, height) in a seqinfo.ini, if it exists and has both."""
    width, height = (_read_setting(path, key) for key in (b"imWidth", b"imHeight"))
    return None if width is None or height is None else (width, height)


def _read_setting(path: Path, key: bytes) -> float | None:
    content = path.read_bytes() if path.is_file() else b""
    match = re.search(rb"(?im)^\s*%b\s*=\s*(\d+(\.\d+)?)" % key, content)
    return float(match[1]) if match else None


def _replace_hidden_queries(queries: list[Query], test: list[Scene]) -> list[Query]:
    """Move each hidden query to the nearest unused frame in which its person is visible."""
    visible_boxes = group_boxes_by_identity(test)
    used = {(query.identity, query.frame) for query in queries}
    visible_queries = []
    for query in queries:
        frame, boxes = query.frame, visible_boxes.get(query.identity, {})
        unused = [
            (abs(other - frame), other) for other in boxes if (query.identity, other) not in used
        ]
        if frame not in boxes and unused:
            _, frame = min(unused)
            used.add((query.identity, frame))
        if frame in boxes and len(boxes) >= 2:
            visible_queries.append(Query(frame, boxes[frame], query.identity))
    return visible_queries
