"""Writing detections as COCO results and as MOTChallenge text."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from person_search.api.results import Detections
from person_search.config.options import EVERY_FRAME_RATE, check_rate
from person_search.data.datasets import coco, mot
from person_search.data.datasets.parsing import (
    find_person_ids,
    parse_relative_path,
    wrap_parse_errors,
)
from person_search.errors import InputError, check_types
from person_search.media.image import count_pages
from person_search.media.video import TIME_EPSILON, VideoFrame, sample_video
from person_search.retrieval.tracker import Tracker
from person_search.structures import People
from person_search.utils.file_io import atomic_write, check_output

COCO_SIGNATURES = '[\n{"source": ', "[\n\n]\n"
DEFAULT_FRAME_RATE = 25.0  # of an image sequence with no seqinfo.ini
ONE_SEQUENCE_MESSAGE = "MOTChallenge text holds one video or one directory of frames"

type NumberedFrame = tuple[int, People, Sequence[int]]  # its number from 1, and its track ids


@check_types
def save_detections(
    frames: Iterable[Detections],
    out: str | Path,
    *,
    annotations: str | Path | None = None,
    rate: float | None = None,
) -> None:
    """Write the output of `Model.detect` in a format that other tools read.

    Args:
        frames: The detections.
        out: A .json file for COCO results, or a .txt file for MOTChallenge text. Only earlier COCO
            results of this function are replaced.
        annotations: A COCO file whose image ids and person category the results should use.
        rate: For MOTChallenge text of a directory, its frames per second. The default is that in
            the sequence's seqinfo.ini, or else 25.
    """
    out = Path(out)
    match out.suffix.lower():
        case ".json":
            check_output(out, COCO_SIGNATURES)
            chunks = _format_coco_results(frames, Path(annotations) if annotations else None)
        case ".txt" if annotations is None:
            check_output(out, signature=())  # nothing tells it from a benchmark's own det.txt
            chunks = _format_mot_rows(_number_frames(iter(frames), rate))
        case ".txt":
            raise InputError("`annotations` applies only to COCO results. Leave it out.")
        case _:
            raise InputError(
                f"Expected a name ending in .json (COCO) or .txt (MOTChallenge), got `out={out}`."
            )
    with atomic_write(out) as file:
        file.writelines(chunk.encode() for chunk in chunks)


def _format_coco_results(frames: Iterable[Detections], annotations: Path | None) -> Iterator[str]:
    ids_by_name, category_id = _read_coco_ids(annotations) if annotations else ({}, coco.PERSON_ID)
    sources_by_id: dict[int | str, str] = {}
    separator = ""
    yield "[\n"
    for frame in frames:
        path = Path(frame.source)
        image_id: int | str = int(path.stem) if path.stem.isdecimal() else path.stem
        if frame.time is not None:
            image_id = f"{path.name}@{frame.time:.3f}"
        if annotations:
            parts = path.absolute().parts
            names = ("/".join(parts[start:]) for start in range(len(parts)))  # longest first
            name = next((name for name in names if name in ids_by_name), None)
            if name is None or frame.time is not None:
                raise InputError(f"{frame.source} is not among the images of {annotations}.")
            image_id = ids_by_name[name]
        if sources_by_id.setdefault(image_id, frame.source) != frame.source:
            raise InputError(
                f"{sources_by_id[image_id]} and {frame.source} would share the image_id "
                f"{image_id!r}. Pass one directory, or `annotations` that list both."
            )
        for box, score in zip(frame.people.boxes, frame.people.scores.tolist(), strict=True):
            result = {
                "source": frame.source,
                "image_id": image_id,
                "category_id": category_id,
                "bbox": coco.format_bbox(box),
                "score": round(score, 6),
            }
            yield separator + json.dumps(result)
            separator = ",\n"
    yield "\n]\n"


def _read_coco_ids(path: Path) -> tuple[dict[str, int | str], int]:
    """Return the id of each image by its file name, and the id of the person category."""
    with wrap_parse_errors(path, "a COCO file whose 'images' have an id and a file_name"):
        document = json.loads(path.read_bytes())
        ids = {parse_relative_path(item["file_name"]): item["id"] for item in document["images"]}
        names = {item["id"]: item.get("name") for item in document.get("categories", [])}
        used_ids = {item.get("category_id") for item in document.get("annotations", [])} - {None}
        return ids, min(find_person_ids(names, used_ids or None)) if names else coco.PERSON_ID


def _format_mot_rows(frames: Iterable[NumberedFrame]) -> Iterator[str]:
    for number, people, track_ids in frames:
        for box, score, track_id in zip(people.boxes, people.scores, track_ids, strict=True):
            xywh = ",".join(map(str, coco.format_bbox(box + mot.ORIGIN)))
            yield f"{number},{track_id + 1},{xywh},{score:.6f},-1,-1,-1\n"


def _number_frames(frames: Iterator[Detections], rate: float | None) -> Iterator[NumberedFrame]:
    if (first := next(frames, None)) is None:
        return
    path = Path(first.source)
    if first.time is None:
        yield from _track_images([first, *frames], rate)
        return
    if count_pages(path):
        raise InputError(f"{ONE_SEQUENCE_MESSAGE}, but {path} is an image with several pages.")
    # Counted, because a variable frame rate gives no formula from a time to a frame's number.
    items = sample_video(path, EVERY_FRAME_RATE)
    times = [item.time for item in items if isinstance(item, VideoFrame)]
    for frame in chain([first], frames):
        if frame.source != first.source or frame.time is None or frame.track_ids is None:
            raise InputError(f"{ONE_SEQUENCE_MESSAGE}, got {path} and {frame.source}.")
        yield bisect_left(times, frame.time - TIME_EPSILON) + 1, frame.people, frame.track_ids


def _track_images(frames: list[Detections], rate: float | None) -> Iterator[NumberedFrame]:
    """Number the images of one directory, by their names or else in order, and track people."""
    paths = [Path(frame.source).absolute() for frame in frames]
    directory = paths[0].parent
    for frame, path in zip(frames, paths, strict=True):
        if frame.time is not None or path.parent != directory:
            raise InputError(f"{ONE_SEQUENCE_MESSAGE}, got {frames[0].source} and {frame.source}.")
    numbers = {path: number for number, path in mot.list_frames(directory).items()}
    if not numbers.keys() >= set(paths):
        numbers = {path: number for number, path in enumerate(paths, start=1)}
    if rate is None:
        rate = mot.read_frame_rate(directory.parent / "seqinfo.ini") or DEFAULT_FRAME_RATE
    tracker = Tracker(check_rate(rate))
    people_by_number = {
        numbers[path]: item.people for path, item in zip(paths, frames, strict=True)
    }
    for number, people in sorted(people_by_number.items()):
        yield number, people, [track.track_id for track in tracker.update(people, number / rate)]
