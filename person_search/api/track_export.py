"""Exporting an index's tracks as a model-labelled COCO dataset."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from person_search.config.options import Filter
from person_search.data.datasets import coco
from person_search.errors import InputError, check_types
from person_search.media.frame_source import read_frame
from person_search.media.image import write_image
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.index import Index, Source
from person_search.structures import UNLABELLED, box_area
from person_search.utils.file_io import GENERATOR, atomic_write
from person_search.utils.logging import escape_unprintable, logger, track_progress

# The layout of CVAT's "COCO 1.0" format.
ANNOTATIONS_PATH = Path("annotations/instances_default.json")
IMAGE_DIRECTORY = Path("images/default")
DESCRIPTION = (
    f"Model-labelled. {GENERATOR} from an index: each box is a detection, and each person_id is a "
    "tracklet, so one person may have several."
)


@check_types
def export_tracks(
    index: str | Path, out: str | Path, where: Filter | None = None
) -> dict[str, int]:
    """Write an index's frames and detections as COCO JSON, with each track as a `person_id`.

    Args:
        index: The index's directory. Files that have changed or are missing are left out.
        out: A new or empty directory.
        where: The sources and times to export.

    Returns:
        The numbers of "frames", "people" and "tracks" written.
    """
    out = Path(out)
    if out.is_file() or any(out.glob("*")):  # an earlier export may have been corrected in place
        raise InputError(f"{out} exists and is not an empty directory. Choose another `out`.")
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    person_ids: dict[tuple[int, int], int] = defaultdict(count().__next__)
    with Index(index) as opened:
        for source, frame in _iter_frames(opened, where or Filter()):
            out.mkdir(0o700, parents=True, exist_ok=True)  # as private as the index
            pixels, image_id = read_frame(source.path, frame.time), len(images) + 1
            name = f"{image_id:06}.jpg"
            write_image(out / IMAGE_DIRECTORY / name, pixels)
            height, width = pixels.shape[:2]
            image = {"id": image_id, "file_name": name, "width": width, "height": height}
            images.append(image | {"camera": frame.source, "time": frame.time})
            rows = zip(frame.people.boxes, frame.people.scores.tolist(), frame.tracks, strict=True)
            for box, score, track in rows:
                is_tracked = frame.time is not None
                person_id = person_ids[source.id, track.track_id] if is_tracked else UNLABELLED
                annotation = {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": coco.PERSON_ID,
                    "bbox": coco.format_bbox(box),
                    "area": round(float(box_area(box)), 2),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": round(score, 6),
                    "person_id": person_id,
                    "attributes": {"person_id": person_id},  # the only place where CVAT keeps it
                }
                annotations.append(annotation)
        info = {"description": DESCRIPTION, "model_labelled": True, "model": opened.settings.model}
    if not images:
        raise InputError(f"{index} has no people to export in the selected, unchanged footage.")
    document = {
        "info": info,
        "licenses": [],
        "categories": [{"id": coco.PERSON_ID, "name": "person", "supercategory": ""}],
        "images": images,
        "annotations": annotations,
    }
    with atomic_write(out / ANNOTATIONS_PATH) as file:
        file.write(json.dumps(document).encode())
    return {"frames": len(images), "people": len(annotations), "tracks": len(person_ids)}


def _iter_frames(index: Index, where: Filter) -> Iterator[tuple[Source, FrameDetections]]:
    """Yield the frames with people that pass `where`, and whose footage can still be read."""
    start, end = where.window
    sources = where.select_sources(index.list_sources(), lambda source: source.paths)
    for source in track_progress(sources, "Files", len(sources)):
        if index.has_footage(source):
            for frame in index.iter_frame_detections(source):
                is_in_range = frame.time is not None and start <= frame.time <= end
                if is_in_range or not where.has_time_range:
                    yield source, frame
        elif index.has_frames(source):
            name, staleness = escape_unprintable(str(source.path)), index.get_staleness(source)
            logger.warning("Left out %s, which is %s.", name, staleness)
