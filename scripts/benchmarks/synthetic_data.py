"""Writes a synthetic dataset of CUHK-SYSU's full size, its results file, and its protocols' cache.

Writing 22 million gallery entries as MATLAB files would take far longer than the benchmark, which
is of cached protocols anyway. So each protocol file is a placeholder whose arrays are cached.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import savemat

from person_search.data.datasets.base import xywh_to_xyxy
from person_search.data.datasets.cuhk_sysu import GALLERY_SIZES, ProtocolArrays
from person_search.data.datasets.parsing import load_cached_arrays
from person_search.structures import l2_normalize

FRAME_COUNT = 18184
TEST_FRAME_COUNT = 6978
BOXES_PER_FRAME = 6
TRAIN_IDENTITY_COUNT = 5532
QUERY_COUNT = 2900
POSITIVES_PER_QUERY = 2
DIM = 256
NAMES = np.array([f"s{frame}.jpg" for frame in range(FRAME_COUNT)])
BOXES = np.array([[100 * index, 50, 60, 160] for index in range(BOXES_PER_FRAME)])


def make_struct(fields: str, rows: list[tuple[Any, ...]]) -> Any:
    return np.array(rows, [(name, object) for name in fields.split()])


def write_annotations(directory: Path) -> None:
    boxes = make_struct("idlocate ishard", [(box, 0) for box in BOXES])
    images = make_struct("imname nAppear box", [(name, len(boxes), boxes) for name in NAMES])
    savemat(directory / "Images.mat", {"Img": images})
    savemat(directory / "pool.mat", {"pool": NAMES[:TEST_FRAME_COUNT, None].astype(object)})
    people = np.empty((TRAIN_IDENTITY_COUNT, 1), object)
    for index in range(TRAIN_IDENTITY_COUNT):
        appearances = [
            (NAMES[TEST_FRAME_COUNT + index + step], BOXES[step], 0) for step in range(3)
        ]
        people[index, 0] = make_struct(
            "idname scene", [(f"p{index}", make_struct("imname idlocate ishard", appearances))]
        )
    savemat(directory / "test/train_test/Train.mat", {"Train": people})


def write_protocols(directory: Path, rng: np.random.Generator) -> None:
    """Query q is box 0 of frame q, and its positives are box k of frame q + k."""
    queries, steps = np.arange(QUERY_COUNT), np.arange(1, POSITIVES_PER_QUERY + 1)
    positives = np.stack(
        [queries.repeat(POSITIVES_PER_QUERY), (queries[:, None] + steps).ravel()], 1
    )
    negatives = np.stack(
        [rng.permutation(TEST_FRAME_COUNT - POSITIVES_PER_QUERY - 1) for _ in queries]
    )
    order = (
        np.hstack([np.tile(steps, (QUERY_COUNT, 1)), negatives + POSITIVES_PER_QUERY + 1])
        + queries[:, None]
    )
    for size in GALLERY_SIZES:
        arrays = ProtocolArrays(
            NAMES[:TEST_FRAME_COUNT],
            queries,
            xywh_to_xyxy(np.tile(BOXES[0], QUERY_COUNT)),
            np.full(QUERY_COUNT, size),
            (order[:, :size] % TEST_FRAME_COUNT).astype(np.int32).ravel(),
            positives,
            xywh_to_xyxy(np.tile(BOXES[steps], (QUERY_COUNT, 1))),
        )
        path = directory / f"TestG{size}.mat"
        path.write_text("A placeholder of the benchmark.")
        load_cached_arrays(path, arrays._asdict)


def write_results(path: Path, rng: np.random.Generator) -> None:
    frame = np.arange(TEST_FRAME_COUNT).repeat(BOXES_PER_FRAME)
    embeddings = rng.standard_normal((TEST_FRAME_COUNT, BOXES_PER_FRAME, DIM), np.float32)
    for step in range(1, POSITIVES_PER_QUERY + 1):
        embeddings[step : step + QUERY_COUNT, step] += 0.25 * embeddings[:QUERY_COUNT, 0]
    np.savez(
        path,
        frames=NAMES[:TEST_FRAME_COUNT],
        frame=frame,
        boxes=xywh_to_xyxy(
            np.tile(BOXES, (TEST_FRAME_COUNT, 1)) + rng.normal(0, 5, (len(frame), 4))
        ),
        scores=rng.uniform(0.5, 1, len(frame)),
        embeddings=l2_normalize(embeddings.reshape(-1, DIM)),
        queries=l2_normalize(embeddings[:QUERY_COUNT, 0]),
    )


if __name__ == "__main__":
    root, rng = Path(sys.argv[1]), np.random.default_rng(0)
    (root / "annotation/test/train_test").mkdir(parents=True)
    write_annotations(root / "annotation")
    write_protocols(root / "annotation/test/train_test", rng)
    write_results(root / "results.npz", rng)
