"""Person crops in Market-1501's layout, which CUHK03-NP and DukeMTMC-reID share."""

import re
from pathlib import Path

from person_search.data.datasets.base import PersonSearchDataset, make_scene
from person_search.errors import InputError
from person_search.media.image import list_files
from person_search.structures import FULL_IMAGE_BOX, Query, Scene

TRAIN, QUERY, GALLERY = "bounding_box_train", "query", "bounding_box_test"
NAME_PATTERN = re.compile(r"(-1|\d{1,18})_c(\d+)")
JUNK_IDENTITY = -1


def matches_layout(root: Path) -> bool:
    return (root / TRAIN).is_dir() or (root / GALLERY).is_dir()


def load_dataset(root: Path) -> PersonSearchDataset:
    """Each crop is a scene with one full-image box. A junk crop is a scene with no box."""
    train = [scene for scene in _read_directory(root / TRAIN, f"{TRAIN}/") if len(scene.boxes)]
    query_scenes = [
        scene for scene in _read_directory(root / QUERY, f"{QUERY}/") if len(scene.boxes)
    ]
    queries = [
        Query(index, FULL_IMAGE_BOX[0], int(scene.identities[0]))
        for index, scene in enumerate(query_scenes)
    ]
    test = query_scenes + _read_directory(root / GALLERY, "")
    return PersonSearchDataset(root, "Market-1501", train, test, queries, is_crop_dataset=True)


def _read_directory(directory: Path, prefix: str) -> list[Scene]:
    if not directory.is_dir():
        raise InputError(f"The directory {directory.name} is missing. Expected it at {directory}.")
    scenes = []
    for path in list_files(directory):
        if not (match := NAME_PATTERN.match(path.name)):
            raise InputError(
                f"Cannot parse the file name {path}. Expected <identity>_c<camera>..., as in "
                "0002_c1_01.jpg."
            )
        identity, camera = map(int, match.groups())
        box_count = int(identity != JUNK_IDENTITY)
        name = prefix + path.relative_to(directory).as_posix()
        scenes.append(
            make_scene(name, path, FULL_IMAGE_BOX[:box_count], [identity] * box_count, str(camera))
        )
    return scenes
