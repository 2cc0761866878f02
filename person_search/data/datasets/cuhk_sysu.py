"""CUHK-SYSU (Xiao et al., 2017) and its protocol files."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from person_search.data.datasets.base import (
    FixedGalleries,
    PersonSearchDataset,
    make_scene,
    xywh_to_xyxy,
)
from person_search.data.datasets.parsing import (
    Arrays,
    load_cached_arrays,
    parse_relative_path,
    read_mat,
    wrap_parse_errors,
)
from person_search.structures import UNLABELLED, FloatArray, IntArray, Query, Scene, Trial

GALLERY_SIZES = (50, 100, 500, 1000, 2000, 4000)
DEFAULT_GALLERY_SIZE = 100
# Each subset's file stem and MATLAB variable.
SUBSET_FILES = {"occlusion": ("Occlusion", "Occlusion1"), "resolution": ("Resolution", "Test_Size")}

type BoxKey = tuple[str, bytes]  # a frame name and a box: the files are joined on equal boxes


class ProtocolArrays(NamedTuple):
    """A protocol file's Q queries, E gallery entries and P positives. Frames index `names`."""

    names: NDArray[np.str_]
    query_frames: IntArray  # (Q,)
    query_boxes: FloatArray  # (Q, 4)
    gallery_sizes: IntArray  # (Q,)
    gallery_frames: IntArray  # (E,), concatenated in query order
    positives: IntArray  # (P, 2): a query index and a frame that contains its person
    positive_boxes: FloatArray  # (P, 4)

    def split_galleries(self) -> list[IntArray]:
        return np.split(self.gallery_frames, self.gallery_sizes.cumsum()[:-1])


def read_protocol(path: Path, variable: str) -> ProtocolArrays:
    """Read a protocol file through the cache, because the largest has 11.6 million entries."""
    return ProtocolArrays(
        **load_cached_arrays(path, lambda: _parse_protocol(path, variable)._asdict())
    )


def _parse_protocol(path: Path, variable: str) -> ProtocolArrays:
    names: dict[str, int] = defaultdict(count().__next__)
    query_frames, query_boxes, galleries, positives, positive_boxes = [], [], [], [], []
    for row, entry in enumerate(read_mat(path, variable).flat):
        query, gallery = entry["Query"][0, 0], entry["Gallery"].ravel()
        query_frames.append(names[query["imname"].item()])
        query_boxes.append(query["idlocate"])
        frames = [names[name.item()] for name in gallery["imname"]]
        galleries.append(np.array(frames, np.int32))
        for frame, box in zip(frames, gallery["idlocate"], strict=True):
            if box.size:
                positives.append((row, frame))
                positive_boxes.append(box)
    return ProtocolArrays(
        np.array(list(names)),
        np.array(query_frames),
        xywh_to_xyxy(query_boxes),
        np.array([len(gallery) for gallery in galleries]),
        np.concatenate(galleries),
        np.array(positives).reshape(-1, 2),
        xywh_to_xyxy(positive_boxes),
    )


def matches_layout(root: Path) -> bool:
    names = ("Image/SSM", "annotation/Images.mat", "annotation/pool.mat", "annotation/test")
    return any((root / name).exists() for name in names)


def load_dataset(root: Path) -> PersonSearchDataset:
    boxes = _read_boxes(root / "annotation/Images.mat")
    identities = _read_training_identities(root / "annotation/test/train_test/Train.mat")
    pool = root / "annotation/pool.mat"
    with wrap_parse_errors(pool, "the names of the test frames, all of them in Images.mat"):
        test_boxes = {name: boxes[name] for name in _parse_names(read_mat(pool, "pool").flat)}
    frames = {name: frame for frame, name in enumerate(test_boxes)}

    # Every size lists the same queries and positives, so the smallest file gives the identities.
    sizes = tuple(size for size in GALLERY_SIZES if _get_protocol_file(root, size)[0].is_file())
    path, variable = _get_protocol_file(root, min(sizes, default=DEFAULT_GALLERY_SIZE))
    with wrap_parse_errors(path, "queries and galleries of test frames"):
        arrays = read_protocol(path, variable)
        queries = _assign_test_identities(arrays, frames, identities)

    def build_scene(name: str) -> Scene:
        labels = [identities.get(_make_box_key(name, box), UNLABELLED) for box in boxes[name]]
        return make_scene(name, root / "Image/SSM" / name, boxes[name], labels)

    train = [build_scene(name) for name in boxes if name not in frames]
    load_trials = partial(_load_trials, root, frames, queries)
    galleries = FixedGalleries(GALLERY_SIZES, sizes, DEFAULT_GALLERY_SIZE, load_trials)
    return PersonSearchDataset(
        root, "CUHK-SYSU", train, [build_scene(name) for name in frames], queries, galleries
    )


def _parse_names(cells: Iterable[Any]) -> list[str]:
    return [parse_relative_path(cell.item()) for cell in cells]


def _make_box_key(name: str, box: FloatArray) -> BoxKey:
    return name, box.tobytes()


def _get_protocol_file(root: Path, protocol: int | str) -> tuple[Path, str]:
    """Return the path and MATLAB variable for a gallery size or a subset name."""
    if isinstance(protocol, int):
        return root / f"annotation/test/train_test/TestG{protocol}.mat", f"TestG{protocol}"
    stem, variable = SUBSET_FILES[protocol]
    return root / f"annotation/test/subset/{stem}.mat", variable


def _read_boxes(path: Path) -> dict[str, FloatArray]:
    def parse() -> Arrays:
        images = read_mat(path, "Img").ravel()
        return {
            "names": np.array(_parse_names(images["imname"])),
            "counts": np.array([boxes.size for boxes in images["box"]]),
            "boxes": xywh_to_xyxy(
                [box["idlocate"] for boxes in images["box"] for box in boxes.flat]
            ),
        }

    with wrap_parse_errors(path, "each frame's name and boxes"):
        arrays = load_cached_arrays(path, parse)
    boxes = np.split(arrays["boxes"], arrays["counts"].cumsum())
    return dict(zip(arrays["names"].tolist(), boxes, strict=False))


def _read_training_identities(path: Path) -> dict[BoxKey, int]:
    def parse() -> Arrays:
        people = [person[0, 0]["scene"].ravel() for person in read_mat(path, "Train").flat]
        return {
            "names": np.array(
                [name for appearances in people for name in _parse_names(appearances["imname"])],
                str,
            ),
            "boxes": xywh_to_xyxy(
                [box for appearances in people for box in appearances["idlocate"]]
            ),
            "identities": np.repeat(
                range(len(people)), [len(appearances) for appearances in people]
            ),
        }

    with wrap_parse_errors(path, "each training person's frames and boxes"):
        arrays = load_cached_arrays(path, parse)
    keys = map(_make_box_key, arrays["names"].tolist(), arrays["boxes"], strict=True)
    return dict(zip(keys, arrays["identities"].tolist(), strict=True))


def _assign_test_identities(
    arrays: ProtocolArrays, frames: dict[str, int], identities: dict[BoxKey, int]
) -> list[Query]:
    """Return one query per test identity, and add that identity's boxes to `identities`."""
    offset = max(identities.values(), default=-1) + 1
    names = arrays.names.tolist()
    queries = []
    for row, (name, box) in enumerate(zip(arrays.query_frames, arrays.query_boxes, strict=True)):
        queries.append(Query(frames[names[name]], box, offset + row))
        identities[_make_box_key(names[name], box)] = offset + row
    for (row, name), box in zip(arrays.positives.tolist(), arrays.positive_boxes, strict=True):
        identities[_make_box_key(names[name], box)] = offset + row
    return queries


def _load_trials(
    root: Path, frames: dict[str, int], queries: list[Query], protocol: int | str
) -> list[Trial]:
    path, variable = _get_protocol_file(root, protocol)
    query_indices = {(query.frame, query.box.tobytes()): row for row, query in enumerate(queries)}
    with wrap_parse_errors(
        path, "galleries of test frames, for queries that are among the main ones"
    ):
        arrays = read_protocol(path, variable)
        frame_indices = np.array([frames[name] for name in arrays.names.tolist()], np.int32)
        trials = []
        starts = arrays.positives[:, 0].searchsorted(range(len(arrays.query_frames) + 1))
        for row, gallery in enumerate(arrays.split_galleries()):
            rows = slice(starts[row], starts[row + 1])
            positive_frames = frame_indices[arrays.positives[rows, 1]].tolist()
            # Reversed, so that a frame listed twice keeps its first box.
            targets = dict(
                zip(positive_frames[::-1], arrays.positive_boxes[rows][::-1], strict=True)
            )
            query = query_indices[
                frame_indices[arrays.query_frames[row]], arrays.query_boxes[row].tobytes()
            ]
            unique_frames = np.bincount(frame_indices[gallery]).nonzero()[0].astype(np.int32)
            trials.append(Trial(query, unique_frames, targets, len(positive_frames)))
    return trials
