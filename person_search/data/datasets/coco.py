"""COCO JSON with identities, including the exports of CVAT, Roboflow and GFN."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from person_search.data.datasets.base import PersonSearchDataset, make_scene, xywh_to_xyxy
from person_search.data.datasets.parsing import (
    find_normalized_boxes,
    find_person_ids,
    find_size_mismatches,
    normalize_name,
    parse_relative_path,
    wrap_parse_errors,
)
from person_search.data.splits import sample_queries, split_by_identity
from person_search.errors import InputError
from person_search.media.image import write_image
from person_search.structures import (
    UNLABELLED,
    FloatArray,
    ImageArray,
    IntArray,
    Scene,
    clip_boxes,
)
from person_search.utils.file_io import atomic_write

PERSON_ID = 1  # the category id in COCO, and in the files that this package writes
ROBOFLOW_NAME = "_annotations.coco.json"
ANNOTATION_PATTERNS = (
    "annotations.json",
    "annotations/instances_*.json",
    "annotations/[!.]*.json",
    "[!.]*.json",
)
# A file's identities come from the first of these fields that any of its annotations fills.
IDENTITY_FIELDS = ("person_id", "identity", "track_id")

type JsonObject = dict[str, Any]


class AnnotatedImage(NamedTuple):
    """An image for `write_coco`. The fields after `pixels` are those of `Scene`."""

    pixels: ImageArray
    boxes: FloatArray
    identities: IntArray
    ignore_boxes: FloatArray = np.zeros((0, 4), np.float32)
    background_weight: float = 1


def matches_layout(root: Path) -> bool:
    return bool(_find_annotation_files(root))


def load_dataset(root: Path) -> PersonSearchDataset:
    paths, reader = _find_annotation_files(root), _CocoReader()
    if len(paths) == 1:
        train, test = split_by_identity(reader.read_scenes(paths[0]))
    else:
        train = reader.read_scenes(_find_split_file(paths, "train"))
        test = reader.read_scenes(_find_split_file(paths, "test", "val"))
    queries = sample_queries(train, test)
    return PersonSearchDataset(root, "COCO", train, test, queries, errors=reader.errors)


def format_bbox(box: FloatArray) -> list[float]:
    """Return corners (4,) as x, y, width and height, to a hundredth of a pixel."""
    x1, y1, x2, y2 = box.tolist()
    return [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]


def write_coco(
    root: Path, split: str, samples: Iterable[AnnotatedImage], description: str = ""
) -> None:
    """Write `samples` as `root`/images/`split`/*.jpg and `root`/`split`.json."""
    images: list[JsonObject] = []
    annotations: list[JsonObject] = []
    for image_id, sample in enumerate(samples):
        name = f"{split}/{image_id:05}.jpg"
        height, width = sample.pixels.shape[:2]
        write_image(root / "images" / name, sample.pixels)
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        if sample.background_weight != 1:
            images[-1]["background_weight"] = sample.background_weight
        labels = [{"person_id": identity} for identity in sample.identities.tolist()]
        labels += [{"iscrowd": 1}] * len(sample.ignore_boxes)
        boxes = sample.boxes.tolist() + sample.ignore_boxes.tolist()
        annotations += [
            {"image_id": image_id, "bbox": [x1, y1, x2 - x1, y2 - y1], **label}
            for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True)
        ]
    document = {
        "info": {"description": description},
        "categories": [{"id": PERSON_ID, "name": "person"}],
        "images": images,
        "annotations": [
            {"id": id_, "category_id": PERSON_ID, **item}
            for id_, item in enumerate(annotations, start=1)
        ],
    }
    with atomic_write(root / f"{split}.json") as file:
        file.write(json.dumps(document).encode())


class _CocoReader:
    """Reads the files of one dataset, numbering identities consistently across them."""

    def __init__(self) -> None:
        self.identities: dict[object, int] = defaultdict(count().__next__)
        self.errors: list[str] = []

    def read_scenes(self, path: Path) -> list[Scene]:
        expected = "COCO 'images' (id, file_name) and 'annotations' of people (image_id, bbox)"
        with wrap_parse_errors(path, expected):
            document = json.loads(path.read_bytes())
            _check_document(document)
            categories = {item["id"]: item.get("name") for item in document.get("categories", [])}
            annotations = _select_people(document["annotations"], categories)
            identity_field = _find_identity_field(annotations)
            annotations_by_image = defaultdict(list)
            for annotation in annotations:
                annotations_by_image[annotation["image_id"]].append(annotation)

            names = [parse_relative_path(image["file_name"]) for image in document["images"]]
            if len(set(names)) < len(names):
                raise ValueError("two images have the same file_name")
            directory = _find_image_directory(path, names)
            scenes, stated_sizes = [], {}
            for name, image in zip(names, document["images"], strict=True):
                items = annotations_by_image[image["id"]]
                boxes = xywh_to_xyxy([item["bbox"] for item in items])
                if image.get("height") and image.get("width"):
                    boxes = clip_boxes(boxes, image["height"], image["width"])
                    stated_sizes[directory / name] = float(image["width"]), float(image["height"])
                is_crowd = np.array([int(item.get("iscrowd") or 0) for item in items], np.bool_)
                # Track ids restart in each video, and so in each exported file.
                scope = (path, image.get("video_id")) if identity_field == "track_id" else None
                identities = [
                    self._get_identity(item, identity_field, scope)
                    for item in compress(items, ~is_crowd)
                ]
                camera = image.get("camera", image.get("cam_id"))
                scene = make_scene(
                    name,
                    directory / name,
                    boxes[~is_crowd],
                    identities,
                    None if camera is None else str(camera),
                    image_id=image["id"],
                    categories=categories,
                    ignore_boxes=boxes[is_crowd],
                    background_weight=float(image.get("background_weight", 1)),
                )
                scenes.append(scene)
            xywh = np.array([item["bbox"] for item in annotations], np.float32)
        self.errors += find_normalized_boxes(path, xywh)
        self.errors += find_size_mismatches(path, stated_sizes)
        return scenes

    def _get_identity(self, annotation: JsonObject, field: str, scope: object) -> int:
        """Return the annotation's identity. 7, 7.0 and "7" are equal, and names are allowed."""
        label = _get_label(annotation, field)
        is_known = normalize_name(annotation.get("is_known")) not in ("false", "0")
        if not is_known or re.fullmatch(r"|nan|-\d+(\.0+)?", label):
            return UNLABELLED
        return self.identities[scope, re.sub(r"^(\d+)\.0+$", r"\1", label)]


def _check_document(document: JsonObject) -> None:
    image_ids = {image["id"] for image in document["images"]}
    if len(image_ids) < len(document["images"]):
        raise ValueError("two images have the same id")
    for index, annotation in enumerate(document["annotations"]):
        if annotation["image_id"] not in image_ids:
            raise ValueError(f"annotation {index} has an image_id that no image has")
        if len(annotation["bbox"]) != 4:
            raise ValueError(f"annotation {index} has a bbox that is not [x, y, width, height]")


def _select_people(annotations: list[JsonObject], categories: dict[Any, Any]) -> list[JsonObject]:
    """Return the annotations of people, with their attributes merged in."""
    used_ids = dict.fromkeys(annotation.get("category_id") for annotation in annotations)
    has_names = any(categories.values())
    if has_names and len(categories) == 1 and len(used_ids) <= 1:
        find_person_ids(categories)  # validates the only category, whose id may be omitted
    elif len(used_ids) > 1 or (has_names and used_ids):
        # Only those in use count: Roboflow lists an empty parent category, often named "people".
        person_ids = find_person_ids(categories or used_ids, among=used_ids)
        annotations = [item for item in annotations if item.get("category_id") in person_ids]
    return [_merge_attributes(annotation) for annotation in annotations]


def _merge_attributes(annotation: JsonObject) -> JsonObject:
    """Return `annotation` with CVAT's `attributes` as fields. An "id" among them is an identity."""
    if not isinstance(attributes := annotation.get("attributes"), dict):
        return annotation
    fields = {normalize_name(name): value for name, value in attributes.items()}
    return {"identity": fields.get("id")} | fields | annotation


def _get_label(annotation: JsonObject, field: str) -> str:
    label = annotation.get(field)
    return "" if label is None else str(label).strip()


def _find_identity_field(annotations: list[JsonObject]) -> str:
    for field in IDENTITY_FIELDS:
        if any(_get_label(annotation, field) for annotation in annotations):
            return field
    return IDENTITY_FIELDS[0]


def _find_annotation_files(root: Path) -> list[Path]:
    if root.is_file():
        return [root] if root.suffix.lower() == ".json" else []
    roboflow_paths = [root / split / ROBOFLOW_NAME for split in ("train", "valid", "test")]
    for paths in (roboflow_paths, *(root.glob(pattern) for pattern in ANNOTATION_PATTERNS)):
        if existing := sorted(path for path in paths if path.exists()):
            return existing
    return []


def _get_split_name(path: Path) -> str:
    return path.parent.name if path.name == ROBOFLOW_NAME else path.stem.removeprefix("instances_")


def _find_split_file(paths: list[Path], *keywords: str) -> Path:
    """Return the only file whose split name contains a keyword, trying `keywords` in order."""
    for keyword in keywords:
        matches = [path for path in paths if keyword in _get_split_name(path).lower()]
        if len(matches) == 1:
            return matches[0]
    raise InputError(
        f"Cannot tell which file is the {keywords[0]} split: {', '.join(map(str, paths))}. Name "
        "them train.json and test.json, or pass one file as `data`."
    )


def _find_image_directory(path: Path, names: list[str]) -> Path:
    """Return the conventional directory that contains the most images from `names`."""
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    split = _get_split_name(path)
    candidates = [root / "images" / split, root / split, root / "images", root]
    counts = [sum((directory / name).is_file() for name in names[:100]) for directory in candidates]
    return candidates[counts.index(max(counts))] if any(counts) else root / "images"
