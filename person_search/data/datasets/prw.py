"""PRW (Zheng et al., 2017)."""

from pathlib import Path

from person_search.data.datasets.base import PersonSearchDataset, make_scene, xywh_to_xyxy
from person_search.data.datasets.parsing import (
    parse_relative_path,
    read_mat,
    read_rows,
    wrap_parse_errors,
)
from person_search.structures import Query, Scene


def matches_layout(root: Path) -> bool:
    names = ("frame_train.mat", "frame_test.mat", "query_info.txt")
    return any((root / name).exists() for name in names) or any(root.glob("annotations/*.jpg.mat"))


def load_dataset(root: Path) -> PersonSearchDataset:
    train, test = _read_split(root, "train"), _read_split(root, "test")
    return PersonSearchDataset(
        root, "PRW", train, test, _read_queries(root / "query_info.txt", test)
    )


def _read_split(root: Path, split: str) -> list[Scene]:
    path = root / f"frame_{split}.mat"
    with wrap_parse_errors(path, "a list of frame names"):
        stems = [
            parse_relative_path(cell.item()) for cell in read_mat(path, f"img_index_{split}").flat
        ]
    return [_read_scene(root, f"{stem}.jpg") for stem in stems]


def _read_scene(root: Path, name: str) -> Scene:
    path = root / "annotations" / f"{name}.mat"
    with wrap_parse_errors(path, "rows of id, x, y, w, h"):
        rows = read_mat(path, "box_new", "anno_file", "anno_previous").reshape(-1, 5)
        camera = name.partition("s")[0]
        return make_scene(
            name, root / "frames" / name, xywh_to_xyxy(rows[:, 1:]), rows[:, 0], camera
        )


def _read_queries(path: Path, test: list[Scene]) -> list[Query]:
    frames = {scene.path.stem: frame for frame, scene in enumerate(test)}
    queries = []
    with wrap_parse_errors(path, "lines of id, x, y, w, h and a test frame's name"):
        for number, fields in read_rows(path):
            if len(fields) != 6 or fields[5] not in frames:
                raise ValueError(f"line {number} is '{' '.join(fields)}'")
            queries.append(
                Query(frames[fields[5]], xywh_to_xyxy(fields[1:5])[0], int(float(fields[0])))
            )
    return queries
