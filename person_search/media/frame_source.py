"""Enumerating a gallery's files, and reading images and videos as one stream of frames."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from person_search.errors import InputError
from person_search.media.demuxer import Demuxer, Gap, NotMediaError
from person_search.media.image import (
    Images,
    ImageSource,
    count_pages,
    get_image_path,
    iter_pages,
    read_image,
)
from person_search.media.problems import SourceProblem
from person_search.media.video import TIME_EPSILON, read_video_frame, sample_video
from person_search.structures import ImageArray
from person_search.utils.file_io import has_signature, is_index


class MediaSource(NamedTuple):
    """A file of any kind, or an image in memory.

    Attributes:
        name: The path as it was reached, or "<image N>".
        content: The file's path, or the image.
        paths: The file's resolved path, then each other absolute path by which it was reached.
        is_explicit: Whether it was given itself, as opposed to found in a directory.
        is_hidden: Whether it was found in a directory under a name that starts with a dot.
    """

    name: str
    content: ImageSource
    paths: tuple[Path, ...] = ()
    is_explicit: bool = True
    is_hidden: bool = False


class LazyFrame(NamedTuple):
    """An image, a page or a video frame, whose pixels are produced on demand.

    Attributes:
        source: The name of its `MediaSource`.
        time: None for a single image. See `iter_pages` for the time of a page.
        read: Returns the pixels (H, W, 3), or raises `InputError`.
        image_path: The file of a single image, by which precomputed detections are looked up.
        is_video: Whether it continues the scene of the source's previous frame.
    """

    source: str
    time: float | None
    read: Callable[[], ImageArray]
    image_path: Path | None = None
    is_video: bool = False


def as_list(images: Images) -> list[ImageSource]:
    """Return one image or path as a list of one, and an iterable of them as a list."""
    is_single = isinstance(images, str | bytes) or hasattr(images, "shape")
    if is_single or not isinstance(images, Iterable):
        return [cast("ImageSource", images)]
    return list(cast("Iterable[ImageSource]", images))


def find_sources(gallery: Images) -> list[MediaSource]:
    """List every file among files, directories and images in memory. A file is listed once.

    Raises:
        InputError: A path does not exist, or none of the files is an image or a video.
    """
    entries = as_list(gallery)
    sources: dict[Path | int, MediaSource] = {}
    for position, entry in enumerate(entries):
        if (root := get_image_path(entry)) is None:
            sources[position] = MediaSource(f"<image {position}>", entry)
            continue
        if not root.exists():
            raise InputError(f"{root} does not exist. Expected an image, a video or a directory.")
        for source in walk_sources(root):
            first = sources.get(source.paths[0], source)
            sources[source.paths[0]] = first._replace(
                paths=tuple(dict.fromkeys(first.paths + source.paths)),
                is_explicit=first.is_explicit or source.is_explicit,
                is_hidden=first.is_hidden and source.is_hidden,
            )
    if not any(map(is_media, sources.values())):
        names = ", ".join(map(str, entries)) or "an empty list"
        raise InputError(f"There are no images or videos in {names}.")
    return list(sources.values())


def walk_sources(root: Path) -> Iterator[MediaSource]:
    """Yield the file `root`, or every file below the directory `root`, in order of path.

    Links are followed, except in loops. A directory that is hidden, is an index or cannot be
    listed is yielded in place of its files.
    """
    resolved_root = root.resolve()
    for path in _list_tree(root) if root.is_dir() else [root]:
        link_path = path.parent.resolve() / path.name
        paths = (
            path.resolve() if os.path.exists(path) else link_path,  # noqa: PTH110
            link_path,
            resolved_root / path.relative_to(root),
            Path(os.path.abspath(path)),  # noqa: PTH100
        )
        is_hidden = path != root and path.name.startswith(".")
        yield MediaSource(str(path), path, tuple(dict.fromkeys(paths)), path == root, is_hidden)


def is_media(source: MediaSource) -> bool:
    """Return whether `source` is an image or a video, even one that cannot be decoded."""
    try:
        if (path := get_image_path(source.content)) and not _count_source_pages(source, path):
            Demuxer(path).close()
    except (InputError, OSError) as error:
        return not isinstance(error, NotMediaError)
    return True


def iter_frames(
    source: MediaSource, rate: float, after: float | None = None
) -> Iterator[LazyFrame | SourceProblem]:
    """Yield the frames of `source`, and a problem for each part that cannot be read.

    Args:
        source: A file of any kind, or an image in memory.
        rate: Frames to sample per second of a video. Every page of an image is read.
        after: The time of the frame after which to resume.
    """
    name, path = source.name, get_image_path(source.content)
    try:
        page_count = _count_source_pages(source, path) if path else 1
        if path is None or page_count == 1:
            yield LazyFrame(name, None, partial(read_image, source.content), path)
        elif page_count:
            for time, pixels in iter_pages(path):
                if after is None or time > after:
                    yield LazyFrame(name, time, pixels.view)
        else:
            yield from _iter_video_frames(name, path, rate, after)
    except NotMediaError as error:
        yield SourceProblem(name, "not_media", str(error))
    except InputError as error:
        yield SourceProblem(name, "unreadable", str(error))
    except OSError as error:
        yield SourceProblem(name, "unreadable", f"Cannot read {name}: {error.strerror}.")


def read_frame(source: ImageSource, time: float | None) -> ImageArray:
    """Return the pixels (H, W, 3) of an image, or of a video frame or a page at `time`."""
    path = get_image_path(source)
    if path and not path.is_file():
        return read_image(path)  # raises the error that names the cause
    page_count = count_pages(path) if path else 1
    if path and not page_count:
        frame = read_video_frame(path, time or 0)
        if time is None:
            raise InputError(f"{path} is a video. Choose a frame with `time`, in seconds.")
        return frame.to_rgb()
    if time is None:
        return read_image(source)
    if path is None or page_count == 1:
        raise InputError(f"Got `time={time:g}`, but {path or 'the image'} is not a video.")
    for page_time, pixels in iter_pages(path):
        if page_time >= time - TIME_EPSILON:
            return pixels
    raise InputError(f"{path} ends before `time={time:g}`.")


def _list_tree(root: Path) -> list[Path]:
    leaves: list[Path] = []
    visited: set[Path] = set()
    directories = deque([root])
    while directories:
        directory = directories.popleft()
        resolved = directory.resolve()
        is_loop = directory != root and directory.parent.resolve().is_relative_to(resolved)
        if is_loop or resolved in visited:
            continue
        visited.add(resolved)
        try:
            children = sorted(directory.iterdir())
        except OSError:
            leaves.append(directory)
            continue
        for child in children:
            if not child.is_dir() or child.name.startswith(".") or is_index(child):
                leaves.append(child)
            elif child.is_symlink():  # last, so that a directory is named by its own path
                directories.append(child)
            else:
                directories.appendleft(child)
    return sorted(leaves)


def _count_source_pages(source: MediaSource, path: Path) -> int:
    """Return `count_pages(path)`, or raise the reason for which the file is not read."""
    if source.is_hidden:
        raise NotMediaError(f"{source.name} is hidden.")
    path.stat()  # raises for a dangling link
    if path.is_dir() and not is_index(path):
        next(path.iterdir(), None)  # raises the error that ended the walk here
    if not path.is_file():
        raise NotMediaError(f"{source.name} is not a regular file.")
    page_count = count_pages(path)
    if page_count and not source.is_explicit and has_signature(path):
        raise NotMediaError(f"{source.name} is a report of person_search.")
    return page_count


def _iter_video_frames(
    name: str, path: Path, rate: float, after: float | None
) -> Iterator[LazyFrame | SourceProblem]:
    with Demuxer(path) as demuxer:
        stream_count = demuxer.stream_count
    if stream_count > 1:
        reason = f"{name} has {stream_count} video streams, and only the first is read."
        yield SourceProblem(name, "partial", reason)
    for item in sample_video(path, rate, after):
        if isinstance(item, Gap):
            yield SourceProblem(name, "damaged", gaps=[item])
        else:
            yield LazyFrame(name, item.time, item.to_rgb, is_video=True)
