"""The registry of dataset formats, and format detection from a directory's layout."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from person_search.data.datasets import coco, cuhk_sysu, market1501, mot, prw
from person_search.data.datasets.base import PersonSearchDataset, make_scene
from person_search.data.splits import sample_queries, split_by_identity
from person_search.errors import InputError, check_type, check_types
from person_search.structures import Scene

type Loader = Callable[[Path], PersonSearchDataset | Iterable[Scene]]


class _Format(NamedTuple):
    matches_layout: Callable[[Path], bool]
    load: Callable[[Path], PersonSearchDataset]


_BUILT_IN_FORMATS = [
    _Format(reader.matches_layout, reader.load_dataset)
    for reader in (cuhk_sysu, prw, mot, market1501, coco)
]
_REGISTERED_FORMATS: dict[str, _Format] = {}


@check_types
def register_dataset(
    name: str, *, matches_layout: Callable[[Path], bool]
) -> Callable[[Loader], Loader]:
    """Return a decorator that registers a function as the loader of a dataset format.

    The loader takes the dataset's path. It returns either all the scenes, which are then split by
    identity, or a `PersonSearchDataset` with its own splits. Queries are sampled if it has none.

    Args:
        name: The format's name, which `inspect` reports. Registering a name again replaces it.
        matches_layout: Returns whether a path is a dataset in this format. Registered formats are
            tried before the built-in ones.

    Returns:
        A decorator that returns the loader unchanged.
    """

    def register(loader: Loader) -> Loader:
        _REGISTERED_FORMATS[name] = _Format(matches_layout, partial(_call_loader, name, loader))
        return loader

    return register


@check_types
def load_dataset(path: str | Path, *, strict: bool = True) -> PersonSearchDataset:
    """Read a dataset's annotations, detecting the format from its layout.

    Args:
        path: The dataset's directory, or one COCO JSON file.
        strict: Whether to raise `InputError` if the dataset has `errors`.

    Returns:
        The training scenes, test scenes and queries.
    """
    root = Path(path)
    if not root.exists():
        raise InputError(f"{root} does not exist. Expected a dataset directory.")
    # Extracting an archive often leaves the dataset one level deeper.
    for candidates in ([root], sorted(root.glob("[!._]*/"))):
        formats = {path: format_ for path in candidates if (format_ := _detect_format(path))}
        if len(formats) > 1:
            names = ", ".join(path.name for path in formats)
            raise InputError(f"{root} contains several datasets: {names}. Pass one of them.")
        for dataset_path, format_ in formats.items():
            dataset = format_.load(dataset_path)
            if strict and dataset.errors:
                raise InputError(dataset.errors[0])
            return dataset
    raise InputError(
        f"Found no annotations in {root}. Expected annotation/Images.mat (CUHK-SYSU), "
        "frame_train.mat (PRW), <sequence>/gt/gt.txt (MOTChallenge), bounding_box_train "
        "(Market-1501), annotations.json (COCO), or a format that a plug-in has registered."
    )


def load_v1_dataset(path: str | Path) -> PersonSearchDataset:
    """Like `load_dataset`, but read MOTChallenge data as version-1 runs were trained on it."""
    dataset = load_dataset(path)
    return mot.load_v1_dataset(dataset.root) if dataset.format == mot.FORMAT else dataset


def _detect_format(root: Path) -> _Format | None:
    formats = (*_REGISTERED_FORMATS.values(), *_BUILT_IN_FORMATS)
    return next((format_ for format_ in formats if format_.matches_layout(root)), None)


def _call_loader(name: str, loader: Loader, root: Path) -> PersonSearchDataset:
    """Call a registered loader, then validate and complete its result."""
    result = loader(root)
    check_type(f"{name} loader result", result, PersonSearchDataset | Iterable[Scene])
    if isinstance(result, PersonSearchDataset):
        train, test = _normalize_scenes(name, result.train), _normalize_scenes(name, result.test)
        dataset = replace(result, train=train, test=test)
    else:
        dataset = PersonSearchDataset(
            root, name, *split_by_identity(_normalize_scenes(name, result))
        )
    for query in dataset.queries:
        if not 0 <= query.frame < len(dataset.test):
            raise InputError(
                f"The '{name}' loader returned a query with frame={query.frame}. Expected an index "
                f"into its {len(dataset.test)} test scenes."
            )
    return replace(dataset, queries=dataset.queries or sample_queries(dataset.train, dataset.test))


def _normalize_scenes(name: str, scenes: Iterable[Scene]) -> list[Scene]:
    scenes = list(scenes)
    check_type(f"{name} scenes", scenes, list[Scene])
    for scene_name, count in Counter(scene.name for scene in scenes).items():
        if count > 1:
            raise InputError(
                f"The '{name}' loader returned {count} scenes named '{scene_name}'. Names must be "
                "unique."
            )
    return [make_scene(**vars(replace(scene, path=Path(scene.path)))) for scene in scenes]
