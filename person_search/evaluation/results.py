"""A model's output on a test set, and the `.npz` file that stores it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self
from zipfile import BadZipFile, ZipFile

import numpy as np

from person_search.data.datasets.base import PersonSearchDataset
from person_search.errors import InputError, check_format_version
from person_search.structures import BoolArray, FloatArray, IntArray, People
from person_search.utils.file_io import atomic_write, check_output

FORMAT_VERSION = 1
MAX_RESULTS_BYTES = 2**34
ARRAY_NAMES = ("frames", "frame", "boxes", "scores", "embeddings", "queries")


@dataclass(frozen=True, eq=False)
class Results:
    """The detections and query embeddings of a test set.

    Attributes:
        frames: The F frame names.
        frame: Each detection's index (N,) into `frames`, in ascending order.
        people: The N detections.
        queries: The query embeddings (Q, D).
    """

    frames: list[str]
    frame: IntArray
    people: People
    queries: FloatArray

    @classmethod
    def gather(cls, frames: list[str], detections: Sequence[People], queries: FloatArray) -> Self:
        """Concatenate the `detections` of each of the `frames`."""
        concatenated = People(
            np.concatenate([people.boxes for people in detections]),
            np.concatenate([people.scores for people in detections]),
            np.concatenate([people.embeddings for people in detections]),
        )
        frame = np.repeat(range(len(detections)), list(map(len, detections)))
        return cls(frames, frame, concatenated, queries)

    @cached_property
    def offsets(self) -> IntArray:
        """Row offsets (F + 1,): frame f's detections are rows `offsets[f]:offsets[f + 1]`."""
        return self.frame.searchsorted(np.arange(len(self.frames) + 1))

    def get_rows(self, frame: int) -> slice:
        """Return the rows of the detections in `frame`."""
        return slice(self.offsets[frame], self.offsets[frame + 1])

    def find_detections(self, frames: IntArray) -> tuple[IntArray, IntArray]:
        """For every detection in `frames`, return its frame's index in `frames` and its row."""
        starts = self.offsets[frames]
        counts = self.offsets[frames + 1] - starts
        indices = np.repeat(np.arange(len(frames)), counts)
        return indices, np.arange(len(indices)) + (starts - (counts.cumsum() - counts))[indices]

    def select(self, rows: IntArray | BoolArray) -> Self:
        return replace(self, frame=self.frame[rows], people=self.people[rows])

    def filter_by_score(self, min_score: float) -> Self:
        return self.select(self.people.scores >= min_score)

    def save(self, path: Path) -> None:
        """Write a results file atomically, if `check_results_output` accepts `path`."""
        check_results_output(path)
        with atomic_write(path) as file:
            np.savez(
                file,
                version=FORMAT_VERSION,
                frames=np.array(self.frames),
                frame=self.frame,
                boxes=self.people.boxes,
                scores=self.people.scores,
                embeddings=self.people.embeddings,
                queries=self.queries,
            )


def check_results_output(path: Path) -> None:
    """Raise `InputError` unless `path` is a new file or one that `Results.save` wrote."""
    members = []
    with suppress(OSError, BadZipFile):
        if path.is_file():
            with ZipFile(path) as archive:
                members = archive.namelist()
    is_own = members == [f"{name}.npy" for name in ("version", *ARRAY_NAMES)]
    check_output(path, signature=members[-1] if is_own else ())


def load_results(path: Path, dataset: PersonSearchDataset) -> Results:
    """Read any program's results file, with its frames reordered as in `dataset.test`."""
    arrays = _read_arrays(path)
    try:
        people = People(arrays["boxes"], arrays["scores"], arrays["embeddings"])
        _check_arrays(arrays, len(dataset.queries))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a results file for {dataset.root}. {error}") from error
    frame = _get_frame_indices(path, arrays["frames"].astype(str).tolist(), dataset)[
        arrays["frame"]
    ]
    order = frame.argsort(kind="stable")
    names = [scene.name for scene in dataset.test]
    return Results(names, frame[order], people[order], arrays["queries"])


def _read_arrays(path: Path) -> dict[str, Any]:
    expected = f"A results file is an .npz of plain arrays: {', '.join(ARRAY_NAMES)}."
    try:
        with np.load(path) as file:
            if sum(member.file_size for member in file.zip.infolist()) > MAX_RESULTS_BYTES:
                raise InputError(
                    f"{path} unpacks to over {MAX_RESULTS_BYTES:,} bytes, which is the limit."
                )
            check_format_version(path, int(file.get("version", FORMAT_VERSION)), FORMAT_VERSION)
            if missing := [name for name in ARRAY_NAMES if name not in file]:
                raise InputError(f"{path} has no '{missing[0]}'. {expected}")
            arrays = {name: file[name] for name in ARRAY_NAMES}
        for name in ARRAY_NAMES[2:]:
            # Integers and half floats overflow in areas and dot products.
            arrays[name] = arrays[name].astype(np.result_type(arrays[name], np.float32), copy=False)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. {expected}") from error
    except (OSError, ValueError, TypeError, EOFError, BadZipFile, MemoryError) as error:
        raise InputError(f"Cannot read {path}. {expected}") from error
    return arrays


def _check_arrays(arrays: dict[str, Any], query_count: int) -> None:
    frame, frames = arrays["frame"], arrays["frames"]
    if frames.ndim != 1:
        raise ValueError(f"Expected 'frames' to be a list of names, got shape {frames.shape}.")
    if frame.shape != arrays["scores"].shape or frame.dtype.kind not in "iu":
        raise ValueError(
            f"Expected one integer per box in 'frame', got {frame.dtype} {frame.shape}."
        )
    if ((frame < 0) | (frame >= len(frames))).any():
        raise ValueError(f"'frame' must index the {len(frames)} 'frames', from 0.")
    if arrays["queries"].shape != (shape := (query_count, arrays["embeddings"].shape[1])):
        raise ValueError(
            f"Expected 'queries' to have shape {shape}, got {arrays['queries'].shape}."
        )
    for name in ARRAY_NAMES[2:]:
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"'{name}' contains NaN or infinity.")


def _get_frame_indices(path: Path, names: list[str], dataset: PersonSearchDataset) -> IntArray:
    """Return each name's index in the test set. A base name suffices if it is unique."""
    base_names = [PurePosixPath(scene.name).name for scene in dataset.test]
    counts = Counter(base_names)
    index = {name: frame for frame, name in enumerate(base_names) if counts[name] == 1}
    index |= {scene.name: frame for frame, scene in enumerate(dataset.test)}
    if unknown := [name for name in names if name not in index]:
        raise InputError(
            f"{len(unknown)} frames of {path}, such as '{unknown[0]}', are not test frames of "
            f"{dataset.root}. Pass the dataset that the results were computed on as `data`."
        )
    return np.array([index[name] for name in names], np.int64)
