"""Parsing, validation and caching of annotation files."""

import math
import re
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image

from person_search.errors import InputError, check_file_size
from person_search.utils.file_io import atomic_write, get_cache_path, hash_file

PARSE_ERRORS = (
    ValueError,
    TypeError,
    AttributeError,
    LookupError,
    ArithmeticError,
    RecursionError,
    NotImplementedError,
    OSError,
    zlib.error,
)
MAX_ANNOTATION_BYTES = 2**31
CACHE_VERSION = 2
PERSON_CATEGORY_PATTERN = re.compile(r"people|(person|pedestrian|human)s?")
MAX_NORMALIZED_FRACTION = 0.1  # a few sub-pixel boxes are stray clicks, not a coordinate system
SIZE_TOLERANCE = 0.01  # relative; covers a stated height of 1088 for 1080-line video
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)

type Arrays = dict[str, NDArray[Any]]


@contextmanager
def wrap_parse_errors(path: Path, expected: str) -> Iterator[None]:
    """Convert errors raised while parsing `path` to an `InputError` that states `expected`."""
    if not path.is_file():
        raise InputError(f"The annotation file {path.name} is missing. Expected it at {path}.")
    check_file_size(path, MAX_ANNOTATION_BYTES)
    try:
        yield
    except InputError:
        raise
    except PARSE_ERRORS as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Cannot read {path}: {cause}. Expected {expected}.") from error


def parse_relative_path(name: object) -> str:
    """Return an annotated image name as a POSIX path, which must not leave the image directory."""
    path = PureWindowsPath(str(name))  # accepts both separators
    if path.anchor or ".." in path.parts:
        raise ValueError(f"the name '{name}' is not a path within the image directory")
    return path.as_posix()


def read_mat(path: Path, *names: str) -> Any:
    """Return the first of the variables `names` that a MATLAB file contains."""
    from scipy.io.matlab import MatReadError, loadmat  # slow to import

    try:
        variables = loadmat(path)
    except MatReadError as error:
        raise ValueError(error) from error
    return variables[next((name for name in names if name in variables), names[0])]


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and fields of each non-blank line. Empty fields are kept."""
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1):
        separator = next((character for character in ";," if character in line), None)
        fields = [field.strip().strip('"') for field in line.split(separator)]
        if any(fields):
            rows.append((number, fields))
    has_trailing_separator = not any(fields[-1] for _, fields in rows)
    return [(number, fields[:-1]) for number, fields in rows] if has_trailing_separator else rows


def read_mot_rows(path: Path, min_columns: int) -> Iterator[list[float]]:
    """Yield the `min_columns` to 10 numbers on each line of a MOTChallenge file."""
    for number, fields in read_rows(path):
        try:
            row = [float(field) for field in fields]
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from error
        if not min_columns <= len(row) <= 10 or not all(map(math.isfinite, row)):
            raise ValueError(f"line {number} is not {min_columns} to 10 finite numbers")
        yield row


def load_cached_arrays(path: Path, parse: Callable[[], Arrays]) -> Arrays:
    """Return `parse()`, cached under the name and content hash of `path`."""
    cache_path = get_cache_path(f"{path.stem}-v{CACHE_VERSION}-{hash_file(path)}.npz")
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(cache_path) as cached:
        return dict(cached)
    arrays = parse()
    with suppress(OSError), atomic_write(cache_path) as file:  # the cache may be read-only
        np.savez(file, **arrays)  # type: ignore[arg-type]  # no array is named allow_pickle
    return arrays


def normalize_name(name: object) -> str:
    """Return a category or attribute name in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def is_person_name(name: object) -> bool:
    """Return whether a category called `name` consists of people."""
    return bool(PERSON_CATEGORY_PATTERN.fullmatch(normalize_name(name)))


def find_person_ids[K](
    category_names: Mapping[K, object], among: Container[K] | None = None
) -> set[K]:
    """Return the ids, of those in `among`, that name people. Raise `ValueError` if none does."""
    ids = {
        id_
        for id_, name in category_names.items()
        if is_person_name(name) and (among is None or id_ in among)
    }
    if not ids:
        listing = ", ".join(
            f"{id_} {name!r}" if name else f"{id_} unnamed" for id_, name in category_names.items()
        )
        raise ValueError(f"no category in use is named 'person' (the categories are {listing})")
    return ids


def find_normalized_boxes(path: Path, boxes: ArrayLike) -> Iterator[str]:
    """Yield an error if the boxes (N, 4) in `path`, as xywh or xyxy, are fractions of the image."""
    magnitudes = np.abs(np.reshape(boxes, (-1, 4))).max(1, initial=0)
    count = int(((magnitudes > 0) & (magnitudes <= 1.01)).sum())
    if count > MAX_NORMALIZED_FRACTION * len(magnitudes):
        yield (
            f"{count} of the {len(magnitudes)} boxes in {path} are normalised to the range 0 to 1. "
            "Expected pixels: multiply them by the image's width and height."
        )


def find_size_mismatches(path: Path, sizes: Mapping[Path, tuple[float, float]]) -> Iterator[str]:
    """Yield an error if an image's (width, height) differs from the one that `path` states."""
    mismatches = [
        (image_path, stated, actual)
        for image_path, stated in sizes.items()
        if (actual := _read_image_size(image_path))
        and any(abs(a - b) > SIZE_TOLERANCE * b for a, b in zip(stated, actual, strict=True))
    ]
    if mismatches:
        image_path, stated, actual = mismatches[0]
        cause = "rotated, perhaps by an EXIF orientation," if stated == actual[::-1] else "resized"
        yield (
            f"The stated size of {len(mismatches)} images differs from their files: {path} gives "
            f"{stated[0]:g}x{stated[1]:g} for {image_path.name}, which is {actual[0]}x{actual[1]}. "
            f"If the images were {cause} after annotation, use the originals or transform the "
            "boxes. Otherwise correct the stated width and height."
        )


def _read_image_size(path: Path) -> tuple[int, int] | None:
    """Return the displayed (width, height) from the header, or None if that is unreadable."""
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        if path.is_file():
            with Image.open(path) as image:
                # Without the test, getexif decodes a whole PNG in search of a late EXIF chunk.
                exif = image.getexif() if "exif" in image.info else Image.Exif()
                if exif.get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS:
                    return image.height, image.width
                return image.size
    return None
