"""Adding files to an index, and removing them.

A frame is committed whole, and a source's frames are committed in order. After any interruption a
source therefore resumes from its last stored frame.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from person_search.errors import InputError
from person_search.inference.onnx_graph import read_graph
from person_search.inference.protocols import Predictor
from person_search.media.frame_source import (
    LazyFrame,
    MediaSource,
    iter_frames,
    read_frame,
    walk_sources,
)
from person_search.media.image import decode_image
from person_search.media.problems import SourceProblem
from person_search.models.weights import RUN_WEIGHTS
from person_search.retrieval.extraction import (
    FrameDetections,
    encode_thumbnail,
    extract_detections,
)
from person_search.retrieval.index import (
    DETECTOR_STEM,
    FORMAT_VERSION,
    ONNX_MODEL_NAME,
    Index,
    IndexSettings,
    Source,
    get_file_signature,
    wrap_sqlite_errors,
)
from person_search.retrieval.tracker import Track, Tracker
from person_search.utils import distributed
from person_search.utils.file_io import (
    INDEX_DATABASE_NAME,
    INDEX_LOCK_NAME,
    atomic_write,
    hash_file,
    is_index,
    is_onnx_file,
    lock_directory,
)
from person_search.utils.logging import escape_unprintable, logger, track_progress

COMMIT_INTERVAL_SECONDS = 2
RETRIED_KINDS = "not_media", "unreadable"  # such a file is opened again by every run
MAX_THUMBNAIL_DIFFERENCE = 2  # mean absolute, of 255


class _Job(NamedTuple):
    """The unread part of a source. `file.name` is the source's resolved path."""

    source: Source
    file: MediaSource
    after: float | None  # the time of its last stored frame
    tracker: Tracker


class _SourceStarted(NamedTuple):
    source: str
    digest: str


class _SourceEnded(NamedTuple):
    source: str


type _Event = _SourceStarted | FrameDetections | SourceProblem | _SourceEnded


@contextmanager
def open_for_writing(
    directory: Path,
    settings: IndexSettings | None = None,
    weights_path: Path | None = None,
    detector_path: Path | None = None,
) -> Iterator[Index]:
    """Open an index as its only writer.

    Args:
        directory: The index's directory.
        settings: If given, a missing index is created with these.
        weights_path: The weights file to copy into a new index.
        detector_path: The model file of a separate detector, to copy likewise.
    """
    if not is_index(directory):
        if settings is None:
            raise InputError(f"There is no index in {directory}.")
        if directory.is_file() or any(directory.glob("*")):
            raise InputError(f"{directory} exists and is not an index. Choose another `out`.")
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
    if not os.access(directory, os.W_OK):
        raise InputError(f"Cannot change the index in {directory}: it is read-only.")
    busy_message = f"Another process is writing to {directory}. Wait until it ends."
    with lock_directory(directory / INDEX_LOCK_NAME, busy_message), wrap_sqlite_errors(directory):
        if settings and not (directory / INDEX_DATABASE_NAME).exists():
            if weights_path:
                name = ONNX_MODEL_NAME if is_onnx_file(weights_path) else RUN_WEIGHTS
                _copy_weights(weights_path, directory / name, settings.model)
            for leftover in directory.glob(f"{DETECTOR_STEM}.*"):  # from an interrupted creation
                leftover.unlink()
            if detector_path and settings.detector and settings.detector != settings.model:
                name = DETECTOR_STEM + (detector_path.suffix or ".bin")
                _copy_weights(detector_path, directory / name, settings.detector)
            Index.create(directory, settings)
        with Index(directory) as index:
            index.prepare_for_writing()
            yield index
            index.save_code_shards(repair=True)


def add_files(index: Index | None, predictor: Predictor, files: Sequence[MediaSource]) -> None:
    """Index what is new, changed or unfinished among `files`.

    Ranks divide the files among them and send their results to rank 0, which alone has `index`.
    """
    plan = distributed.run_on_main_process(
        lambda: (index.settings, _plan_jobs(index, files)) if index else None
    )
    settings, jobs = next(filter(None, distributed.all_gather_object(plan)))
    sources = {job.file.name: job.source for job in jobs}
    events = _run_jobs(_select_local_jobs(jobs), predictor, settings)
    for batch in distributed.gather_periodically(events, COMMIT_INTERVAL_SECONDS):
        distributed.run_on_main_process(partial(_commit_events, index, sources, batch))


def remove_files(index: Index, paths: Sequence[Path]) -> list[Path]:
    """Erase the sources that are at, or were indexed through, `paths`, and return their paths.

    Raises:
        InputError: One of `paths` selects no source. Nothing is erased then.
    """
    sources = index.list_sources()
    selected: dict[int, Source] = {}
    unmatched_paths = []
    for path in paths:
        prefixes = {path.resolve(), Path(os.path.abspath(path))}  # noqa: PTH100
        # Format 1 stored no aliases, so the links that exist now are followed too.
        targets = {file.paths[0] for file in walk_sources(path)}
        matches = {
            source.id: source
            for source in sources
            if source.path in targets
            or any(alias.is_relative_to(prefix) for alias in source.paths for prefix in prefixes)
        }
        selected |= matches
        if not matches:
            unmatched_paths.append(path)
    if not unmatched_paths:
        with index.transaction():
            for source in selected.values():
                index.delete_source(source)
    index.vacuum()  # also after a failed match, since an earlier removal may have stopped here
    if unmatched_paths:
        raise InputError(
            f"{index.path} holds nothing from {unmatched_paths[0]}. Inspect it to list its files."
        )
    return [source.path for source in selected.values() if source.is_media]


def _copy_weights(source: Path, destination: Path, fingerprint: str) -> None:
    with atomic_write(destination, private=True) as copy:
        copy.write(read_graph(source) if is_onnx_file(source) else source.read_bytes())
    if hash_file(destination) not in fingerprint:
        raise InputError(f"{source} changed after it was loaded. Wait until its training ends.")


def _plan_jobs(index: Index, files: Sequence[MediaSource]) -> list[_Job]:
    files = [file._replace(name=str(file.paths[0])) for file in files]
    with index.transaction():
        _relocate_sources(index, files)
        sources = [_register_source(index, file) for file in files]
    jobs = []
    for source, file in zip(sources, files, strict=True):
        if source.is_legacy:
            with index.transaction():
                source = _upgrade_source(index, source, file)
        if not source.is_finished:
            times = index.list_frame_times(source)
            after = times[-1] if times else None
            jobs.append(_Job(source, file, after, _restore_tracker(index, source, after)))
    return jobs


def _relocate_sources(index: Index, files: Sequence[MediaSource]) -> None:
    """Point each source whose content has moved to one of `files` at that file."""
    sources = {source.path: source for source in index.list_sources()}
    displaced: dict[int, list[Source]] = defaultdict(list)  # by size
    for source in list(sources.values()):
        if source.is_obsolete():
            index.delete_source(sources.pop(source.path))
        elif (source.digest or source.is_legacy) and not source.is_unchanged():
            displaced[source.size].append(source)
    moved: dict[int, Source] = {}
    for file in files:
        path, *aliases = file.paths
        size, modified = get_file_signature(path)
        if size not in displaced or (path in sources and sources[path].is_unchanged()):
            continue
        if same := _find_same_content(index, displaced[size], path):
            displaced[size].remove(same)
            aliases += same.aliases if same.path == path else ()
            moved[same.id] = same._replace(path=path, modified=modified, aliases=tuple(aliases))
    for source in moved.values():
        if (overwritten := sources.get(source.path)) and overwritten.id not in moved:
            index.delete_source(overwritten)
    index.update_sources(list(moved.values()))


def _find_same_content(index: Index, candidates: Sequence[Source], path: Path) -> Source | None:
    with suppress(InputError, OSError):  # an unreadable file is reported when it is indexed
        if not path.is_file():
            return None
        digest, modified = hash_file(path), path.stat().st_mtime_ns
        for source in candidates:
            if source.digest == digest:
                return source
            # Format 1 stored no digest, so a stored thumbnail confirms a likely candidate.
            is_likely = source.modified == modified or source.path.name == path.name
            is_moved = source.is_legacy and is_likely and not source.path.exists()
            if is_moved and _has_same_thumbnail(index, source, path):
                return source
    return None


def _has_same_thumbnail(index: Index, source: Source, path: Path) -> bool:
    if not (times := index.list_detection_times(source)):
        return False
    frame = index.get_frame_detections(source, times[-1])
    thumbnail = encode_thumbnail(read_frame(path, frame.time), frame.people.boxes[0].tolist())
    stored, actual = (decode_image(jpeg, path) for jpeg in (frame.thumbnails[0], thumbnail))
    return stored.shape == actual.shape and bool(
        np.abs(stored.astype(int) - actual).mean() < MAX_THUMBNAIL_DIFFERENCE
    )


def _register_source(index: Index, file: MediaSource) -> Source:
    """Return the source of `file`. A changed or unreadable file starts again."""
    path, aliases = file.paths[0], file.paths[1:]
    if (stored := index.get_source(path)) is None:
        return index.add_source(path, aliases)
    source = stored._replace(aliases=tuple(dict.fromkeys(stored.aliases + aliases)))
    if not source.is_unchanged():
        if index.has_frames(source):
            logger.info("%s has changed, and is indexed again.", escape_unprintable(file.name))
        index.delete_source(source)
        return index.add_source(path, source.aliases)
    if source.problem and not source.is_finished and source.problem.kind in RETRIED_KINDS:
        gaps = source.problem.gaps
        source = source._replace(
            problem=SourceProblem(file.name, "damaged", "", gaps) if gaps else None
        )
    if source != stored:
        index.update_sources([source])
    return source


def _upgrade_source(index: Index, source: Source, file: MediaSource) -> Source:
    """Decode a source of format 1 again. Keep its detections if it yields the same frames."""
    times, problem = [], None
    for item in iter_frames(file, index.settings.rate):
        if isinstance(item, LazyFrame):
            times.append(item.time)
        else:
            problem = item.merge(problem)
    stored_times = index.list_frame_times(source)
    if stored_times and not times:
        return source._replace(is_finished=True)  # keep what cannot be rebuilt now
    expected_times = times if source.is_finished else times[: len(stored_times)]
    differences = index.get_legacy_differences(source)
    is_same = (
        len(stored_times) == len(expected_times) > 0
        and np.allclose(
            np.array(stored_times, float), np.array(expected_times, float), 0, 1e-4, True
        )
        and not differences.has_other_pixels
        and not (differences.has_other_times and not differences.has_holes)
    )
    if not is_same:
        index.delete_source(source)
        return index.add_source(source.path, source.aliases)
    source = source._replace(
        format_version=FORMAT_VERSION, digest=hash_file(source.path), problem=problem
    )
    index.update_sources([source])
    return source


def _restore_tracker(index: Index, source: Source, last_time: float | None) -> Tracker:
    """Return the tracker as it was after the stored frame at `last_time`."""
    if last_time is None:
        return Tracker(index.settings.rate)
    tracker = Tracker(index.settings.rate, index.get_next_track_id(source))
    tracks: dict[int, Track] = {}
    for time in index.list_detection_times(source, last_time - tracker.max_age):
        frame = index.get_frame_detections(source, time, tracks)
        tracker.set_track_states(frame.people, time or 0, frame.tracks)
    return tracker


def _select_local_jobs(jobs: Sequence[_Job]) -> list[_Job]:
    """Return this rank's jobs. The largest file goes first, to the rank with the fewest bytes."""
    byte_counts = [0] * distributed.get_world_size()
    ranks = {}
    for job in sorted(jobs, key=lambda job: -job.source.size):
        rank = ranks[job.source.id] = byte_counts.index(min(byte_counts))
        byte_counts[rank] += job.source.size
    return [job for job in jobs if ranks[job.source.id] == distributed.get_rank()]


def _run_jobs(
    jobs: Sequence[_Job], predictor: Predictor, settings: IndexSettings
) -> Iterator[_Event]:
    def iter_items() -> Iterator[LazyFrame | _Event]:
        for source, file, after, _ in track_progress(jobs, "Files", len(jobs)):
            digest = source.digest
            for item in iter_frames(file, settings.rate, after):
                if isinstance(item, LazyFrame) and not digest:
                    try:
                        digest = hash_file(source.path)
                    except OSError as error:
                        reason = f"Cannot read {file.name}: {error.strerror}."
                        yield SourceProblem(file.name, "unreadable", reason)
                        break
                    yield _SourceStarted(file.name, digest)
                yield item
            yield _SourceEnded(file.name)

    trackers = {job.file.name: job.tracker for job in jobs}
    return extract_detections(
        iter_items(), predictor, settings.min_score, trackers.pop, thumbnails=True
    )


def _commit_events(index: Index | None, sources: dict[str, Source], events: list[_Event]) -> None:
    """Store `events` in one transaction, and update `sources`, which is keyed by name."""
    assert index
    with index.transaction():
        for event in events:
            source = sources[event.source]
            match event:
                case _SourceStarted():
                    source = source._replace(digest=event.digest)
                case FrameDetections():
                    index.add_frame(source.id, event)
                    # A single image has no time to resume after, so it ends with its frame.
                    source = source._replace(is_finished=event.time is None)
                case SourceProblem():
                    source = source._replace(problem=event.merge(source.problem))
                case _SourceEnded():
                    is_failed = source.problem and source.problem.kind in RETRIED_KINDS
                    digest = source.digest if index.has_frames(source) else None
                    source = source._replace(is_finished=not is_failed, digest=digest)
            sources[event.source] = source
        index.update_sources([sources[name] for name in {event.source for event in events}])
    index.save_code_shards()
