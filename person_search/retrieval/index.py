"""The persistent index: its SQLite schema and every query.

The database is authoritative. Everything else in the directory, but the weights, is rebuildable.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from person_search.errors import InputError, check_format_version, check_types
from person_search.media.demuxer import Gap
from person_search.media.problems import ProblemKind, SourceProblem
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.legacy import LegacyDifferences, find_legacy_differences
from person_search.retrieval.simhash import CodeStore, Shard, compute_codes
from person_search.retrieval.tracker import Track
from person_search.structures import FloatArray, IntArray, People
from person_search.utils.file_io import INDEX_DATABASE_NAME, atomic_write

FORMAT_VERSION = 2
ONNX_MODEL_NAME = "model.onnx"  # the copy of an ONNX embedder
DETECTOR_STEM = "detector"  # of the copy of a separate detector's model file
BUSY_TIMEOUT_SECONDS = 30
CACHE_SIZE_KIB = 16384
EMBEDDING_DTYPE = np.dtype("<f2")
MISSING_FILE_SIGNATURE = -1, -1
# Embeddings and thumbnails have their own tables, so that scanning `people` is fast.
# AUTOINCREMENT never reuses an id, so a stale code shard cannot refer to the wrong detection.
SCHEMA_1 = """
PRAGMA page_size = 8192;
CREATE TABLE settings (model TEXT, weighted INTEGER, rate REAL, min_score REAL);
CREATE TABLE sources (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB UNIQUE, size INTEGER, modified INTEGER,
    finished INTEGER DEFAULT 0
);
CREATE TABLE frames (source INTEGER REFERENCES sources ON DELETE CASCADE, time REAL);
CREATE INDEX frames_by_time ON frames (source, time);
CREATE TABLE people (
    id INTEGER PRIMARY KEY AUTOINCREMENT, source INTEGER REFERENCES sources ON DELETE CASCADE,
    time REAL, track INTEGER, x1 REAL, y1 REAL, x2 REAL, y2 REAL, score REAL, code BLOB
);
CREATE INDEX people_by_time ON people (source, time);
CREATE INDEX people_by_track ON people (source, track, time);
CREATE TABLE embeddings (id INTEGER PRIMARY KEY REFERENCES people ON DELETE CASCADE, vector BLOB);
CREATE TABLE thumbnails (id INTEGER PRIMARY KEY REFERENCES people ON DELETE CASCADE, jpeg BLOB);
"""
# It only appends columns, so a reader opens format 1 unchanged and uses the records' defaults.
MIGRATION_TO_2 = """
BEGIN;
ALTER TABLE settings ADD COLUMN detector TEXT;
ALTER TABLE settings ADD COLUMN min_height INTEGER;
ALTER TABLE sources ADD COLUMN format_version INTEGER DEFAULT 1;
ALTER TABLE sources ADD COLUMN digest TEXT;
ALTER TABLE sources ADD COLUMN aliases TEXT;
ALTER TABLE sources ADD COLUMN problem TEXT;
PRAGMA user_version = 2;
COMMIT;
"""

type Staleness = Literal["missing", "changed", "outdated"]


class IndexSettings(NamedTuple):
    """What all of an index's detections have in common.

    Attributes:
        model: The fingerprint of the weights and any preprocessing options, or "histogram".
        weighted: Whether similarities are multiplied by detection scores.
        rate: Frames sampled per second of video.
        min_score: The detection score threshold.
        detector: The detector's fingerprint. Format 1 did not record it.
        min_height: The shortest person that multi-scale detection looked for, if it was used.
    """

    model: str
    weighted: bool
    rate: float
    min_score: float
    detector: str | None = None
    min_height: int | None = None


class Source(NamedTuple):
    """A file that is registered in an index.

    Attributes:
        id: Its primary key.
        path: Its resolved path.
        size: Its size in bytes when it was registered.
        modified: Its modification time then, in nanoseconds.
        is_finished: Whether it has been read to its end.
        format_version: The index format under whose decoding rules it was read.
        digest: The hash of its content, once a frame of it has been read.
        aliases: The other absolute paths, through links, by which it was indexed.
        problem: What could not be read of it.
    """

    id: int
    path: Path
    size: int
    modified: int
    is_finished: bool = False
    format_version: int = FORMAT_VERSION
    digest: str | None = None
    aliases: tuple[Path, ...] = ()
    problem: SourceProblem | None = None

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.path, *self.aliases

    @property
    def is_media(self) -> bool:
        return not self.problem or self.problem.kind != "not_media"

    @property
    def is_legacy(self) -> bool:
        return self.format_version < FORMAT_VERSION

    def is_unchanged(self) -> bool:
        """Return whether the file has the size and modification time that are stored."""
        return get_file_signature(self.path) == (self.size, self.modified)

    def is_obsolete(self) -> bool:
        """Return whether no frame of the file could be read, and it has since been deleted."""
        return bool(self.problem) and not self.digest and not os.path.lexists(self.path)


def get_file_signature(path: Path | bytes) -> tuple[int, int]:
    """Return a file's size and modification time, or `MISSING_FILE_SIGNATURE`."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return MISSING_FILE_SIGNATURE
    return status.st_size, status.st_mtime_ns


def decode_embeddings(blobs: Sequence[bytes]) -> FloatArray:
    """Return stored embeddings as float32 (N, D)."""
    if not blobs:
        return np.zeros((0, 0), np.float32)
    embeddings = np.frombuffer(b"".join(blobs), EMBEDDING_DTYPE)
    return embeddings.reshape(len(blobs), -1).astype(np.float32)


@contextmanager
def wrap_sqlite_errors(directory: Path) -> Iterator[None]:
    """Raise SQLite's errors as `InputError`s that name the index and a remedy."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        remedy = "Restore it from a backup, or index the footage again in a new directory."
        if isinstance(error, sqlite3.OperationalError):
            remedy = (
                "Check that its disk has free space and is writable, then run the command again. "
                "Committed data is intact."
            )
        raise InputError(f"Cannot use the index in {directory}: {error}. {remedy}") from error


class Index:
    """An open index. Threads may share it, and it sees what a writer commits while it is open.

    Args:
        path: The index's directory. It may be read-only.
    """

    @check_types
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock = RLock()
        self._connection = self._connect()
        self._code_store = CodeStore(self.path, self._read_code_rows)
        self._shards: list[Shard] = []
        self._shards_version: tuple[int, int] | None = None
        self._legacy_differences: dict[int, LegacyDifferences] = {}
        self.settings = IndexSettings(*self.execute("SELECT * FROM settings")[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    @staticmethod
    def create(directory: Path, settings: IndexSettings) -> None:
        """Write an empty database into `directory`, atomically."""
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
            connection.executescript(SCHEMA_1 + MIGRATION_TO_2)
            placeholders = ", ".join("?" * len(settings))
            connection.execute(f"INSERT INTO settings VALUES ({placeholders})", settings)
            with atomic_write(directory / INDEX_DATABASE_NAME, private=True) as file:
                file.write(connection.serialize())

    def execute(self, query: str, *parameters: object) -> list[Any]:
        """Run one SQL statement and return its rows."""
        with self._lock, wrap_sqlite_errors(self.path):
            return self._connection.execute(query, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Read from one snapshot, and commit all writes or none."""
        with self._lock, wrap_sqlite_errors(self.path), self._connection:
            self._connection.execute("BEGIN")
            yield

    # Sources

    def list_sources(self) -> list[Source]:
        """Return every registered file, by path, including those that are not media."""
        return [_parse_source(row) for row in self.execute("SELECT * FROM sources ORDER BY path")]

    def get_source(self, key: int | str | Path) -> Source | None:
        """Return the source with this id or resolved path."""
        column, value = ("id", key) if isinstance(key, int) else ("path", os.fsencode(key))
        rows = self.execute(f"SELECT * FROM sources WHERE {column} = ?", value)
        return _parse_source(rows[0]) if rows else None

    def get_totals(self) -> dict[str, int]:
        """Return the numbers of "sources" that are media, "frames" and "people"."""
        totals = {"sources": sum(source.is_media for source in self.list_sources())}
        for table in ("frames", "people"):
            [(totals[table],)] = self.execute(f"SELECT count(*) FROM {table}")
        return totals

    def get_staleness(self, source: Source) -> Staleness | None:
        """Return how the stored detections disagree with the file, if they do."""
        if not source.is_unchanged():
            return "changed" if source.path.exists() else "missing"
        return "outdated" if self.get_legacy_differences(source).is_outdated else None

    def has_footage(self, source: Source) -> bool:
        """Return whether reading the file at a stored time gives the frame that was indexed."""
        is_current = source.is_unchanged() and source.path.is_file()
        return is_current and not self.get_legacy_differences(source).has_other_times

    def get_legacy_differences(self, source: Source) -> LegacyDifferences:
        """Return how a video that was indexed in format 1 is decoded differently now."""
        if not source.is_legacy or not source.is_unchanged():
            return LegacyDifferences()
        if source.id not in self._legacy_differences:
            differences = LegacyDifferences()
            if times := [time for time in self.list_frame_times(source) if time is not None]:
                with suppress(InputError, OSError):  # an unreadable file cannot be compared
                    differences = find_legacy_differences(
                        source.path, times, self.settings.rate, is_finished=source.is_finished
                    )
            self._legacy_differences[source.id] = differences
        return self._legacy_differences[source.id]

    def list_problems(self) -> list[SourceProblem]:
        """Return a problem for each file whose current content is not in the index in full."""
        problems = []
        for row in self.execute("SELECT * FROM sources ORDER BY path"):
            _, path, size, modified, is_finished, *details = row
            # Most rows need only a stat, and parsing them all would dominate a search.
            is_clean = is_finished and details and details[0] == FORMAT_VERSION and not details[-1]
            if not (is_clean and get_file_signature(path) == (size, modified)):
                problems.append(self._find_problem(_parse_source(row)))
        return [problem for problem in problems if problem]

    # Frames and detections

    def list_frame_times(self, source: Source) -> list[float | None]:
        """Return the times of a source's stored frames, in order. A single image has [None]."""
        rows = self.execute("SELECT time FROM frames WHERE source = ? ORDER BY time", source.id)
        return [time for (time,) in rows]

    def list_detection_times(self, source: Source, start: float = 0) -> list[float | None]:
        """Return the times, from `start` on, of a source's frames that contain people."""
        query = (
            "SELECT DISTINCT time FROM people WHERE source = ? AND (time >= ? OR time IS NULL) "
            "ORDER BY time"
        )
        return [time for (time,) in self.execute(query, source.id, start)]

    def get_end_times(self) -> dict[int, float | None]:
        """Return the time of the last stored frame of each source that has one, by source id."""
        return dict(self.execute("SELECT source, max(time) FROM frames GROUP BY source"))

    def has_frames(self, source: Source) -> bool:
        """Return whether any frame of `source` is stored."""
        return bool(self.execute("SELECT 1 FROM frames WHERE source = ? LIMIT 1", source.id))

    def get_adjacent_times(self, source: Source, time: float | None) -> tuple[float | None, ...]:
        """Return the last stored time at or before `time`, between its previous and next."""
        frames = "FROM frames WHERE source = ?1"
        [(current,)] = self.execute(
            f"SELECT coalesce((SELECT max(time) {frames} AND time <= ?2), "
            f"(SELECT min(time) {frames}))",
            *(source.id, time),
        )
        [(previous, following)] = self.execute(
            f"SELECT (SELECT max(time) {frames} AND time < ?2), "
            f"(SELECT min(time) {frames} AND time > ?2)",
            *(source.id, current),
        )
        return previous, current, following

    def get_frame_detections(
        self, source: Source, time: float | None, tracks: dict[int, Track] | None = None
    ) -> FrameDetections:
        """Return one stored frame, with boxes in display pixels.

        Args:
            source: The frame's source.
            time: One of the source's stored times.
            tracks: The source's tracks by id, which are reused and extended, so that several frames
                share `Track` objects. A new track starts and ends at `time`.
        """
        rows = self.execute(
            "SELECT track, x1, y1, x2, y2, score, vector, jpeg FROM people "
            "JOIN embeddings USING (id) JOIN thumbnails USING (id) "
            "WHERE source = ? AND time IS ? ORDER BY id",
            *(source.id, time),
        )
        values = np.array([row[1:6] for row in rows], np.float32).reshape(-1, 5)
        boxes = self.get_legacy_differences(source).transform_boxes(values[:, :4])
        people = People(boxes, values[:, 4], decode_embeddings([row[6] for row in rows]))
        tracks = {} if tracks is None else tracks
        frame_tracks = [tracks.setdefault(row[0], Track(row[0], time, time)) for row in rows]
        thumbnails = [row[7] for row in rows]
        return FrameDetections(str(source.path), time, people, frame_tracks, thumbnails)

    def iter_frame_detections(self, source: Source) -> Iterator[FrameDetections]:
        """Yield each of a source's frames that contains people, in order of time."""
        tracks: dict[int, Track] = {}
        for time in self.list_detection_times(source):
            frame = self.get_frame_detections(source, time, tracks)
            for track in frame.tracks:
                track.end = time
            yield frame

    def get_track_span(
        self, source_id: int, track_id: int, window: tuple[float, float]
    ) -> tuple[float | None, float | None]:
        """Return the first and last time of a track within `window`."""
        rows = "FROM people WHERE source = ?1 AND track = ?2 AND time BETWEEN ?3 AND ?4"
        query = f"SELECT (SELECT min(time) {rows}), (SELECT max(time) {rows})"
        [(start, end)] = self.execute(query, source_id, track_id, *window)
        return start, end

    def list_tracks(self) -> list[tuple[int, int]]:
        """Return the source id and track id of each track of two or more frames."""
        return self.execute(
            "SELECT source, track FROM people GROUP BY source, track "
            "HAVING count(*) > 1 ORDER BY source, track"
        )

    def list_track_detections(self, source_id: int, track_id: int) -> list[tuple[int, float]]:
        """Return the id and time of each of a track's detections, in order of time."""
        query = "SELECT id, time FROM people WHERE source = ? AND track = ? ORDER BY time"
        return self.execute(query, source_id, track_id)

    def get_next_track_id(self, source: Source) -> int:
        """Return the lowest track id above all of a source's."""
        query = "SELECT coalesce(max(track) + 1, 0) FROM people WHERE source = ?"
        return int(self.execute(query, source.id)[0][0])

    def read_embeddings(self, detection_ids: IntArray) -> tuple[list[Any], FloatArray]:
        """Return rows (source id, track id, time, score) and embeddings (N, D) of detections."""
        rows = self.execute(
            "SELECT source, track, time, score, vector FROM people JOIN embeddings USING (id) "
            "WHERE id IN (SELECT value FROM json_each(?))",
            json.dumps(detection_ids.tolist()),
        )
        return [row[:-1] for row in rows], decode_embeddings([row[-1] for row in rows])

    def load_code_shards(self) -> list[Shard]:
        """Return the SimHash codes of all detections. They are cached until the next write."""
        version = self.execute("PRAGMA data_version")[0][0], self._connection.total_changes
        if version != self._shards_version:
            self._shards = self._code_store.load_shards(self._get_max_detection_id())
            self._shards_version = version
        return self._shards

    # Writing. The caller holds the index's lock file.

    def prepare_for_writing(self) -> None:
        """Migrate to the current format, and let readers continue during writes."""
        self.execute("PRAGMA journal_mode = WAL")
        if self.execute("PRAGMA user_version") == [(1,)]:
            self._connection.executescript(MIGRATION_TO_2)

    def set_detector(self, fingerprint: str, min_height: int | None) -> None:
        """Record the detector and its `min_height`, which an index of format 1 lacks."""
        with self.transaction():
            self.execute(
                "UPDATE settings SET detector = ?, min_height = ?", fingerprint, min_height
            )
        self.settings = self.settings._replace(detector=fingerprint, min_height=min_height)

    def add_source(self, path: Path, aliases: tuple[Path, ...] = ()) -> Source:
        """Register the file at the resolved `path` as unread."""
        [(source_id,)] = self.execute("INSERT INTO sources DEFAULT VALUES RETURNING id")
        source = Source(source_id, path, *get_file_signature(path), aliases=aliases)
        self.update_sources([source])
        return source

    def update_sources(self, sources: Sequence[Source]) -> None:
        """Store every field of `sources`, which may exchange paths among themselves."""
        for source in sources:
            self.execute("UPDATE sources SET path = NULL WHERE id = ?", source.id)
        for source in sources:
            self.execute(
                "UPDATE sources SET path = ?2, size = ?3, modified = ?4, finished = ?5, "
                "format_version = ?6, digest = ?7, aliases = ?8, problem = ?9 WHERE id = ?1",
                *_serialize_source(source),
            )

    def delete_source(self, source: Source) -> None:
        """Delete a source with its frames, its detections and the shards that hold their codes."""
        rows = self.execute("SELECT id FROM people WHERE source = ?", source.id)
        self._code_store.delete_shards(detection_id for (detection_id,) in rows)
        self.execute("DELETE FROM sources WHERE id = ?", source.id)

    def add_frame(self, source_id: int, frame: FrameDetections) -> None:
        """Store a frame with its detections, tracks and thumbnails."""
        execute, people = self._connection.execute, frame.people
        execute("INSERT INTO frames VALUES (?, ?)", (source_id, frame.time))
        codes = compute_codes(people.embeddings)
        embeddings = people.embeddings.astype(EMBEDDING_DTYPE)
        scores = people.scores.tolist()
        for row, box in enumerate(people.boxes.tolist()):
            location = source_id, frame.time, frame.tracks[row].track_id, *box
            detection_id = execute(
                "INSERT INTO people VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*location, scores[row], codes[row].tobytes()),
            ).lastrowid
            execute(
                "INSERT INTO embeddings VALUES (?, ?)", (detection_id, embeddings[row].tobytes())
            )
            execute("INSERT INTO thumbnails VALUES (?, ?)", (detection_id, frame.thumbnails[row]))

    def save_code_shards(self, *, repair: bool = False) -> None:
        """Write the full code shards that are missing or, with `repair`, invalid."""
        self._code_store.save_shards(self._get_max_detection_id(), repair=repair)

    def vacuum(self) -> None:
        """Rewrite the database and truncate its write-ahead log, so that no deleted row remains."""
        self.execute("VACUUM")
        [(is_busy, *_)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_busy:
            raise InputError(
                f"A reader holds old pages of {self.path}. Close it, and remove again."
            )

    def _connect(self) -> sqlite3.Connection:
        database = self.path / INDEX_DATABASE_NAME
        if not database.is_file():
            raise InputError(
                f"There is no index in {self.path}. Create one with the index command."
            )
        uri = database.absolute().as_uri()
        # A reader of a write-ahead log needs files beside the database, unless it is immutable.
        if not (os.access(self.path, os.W_OK) and os.access(database, os.W_OK)):
            uri += "?mode=ro" if Path(f"{database}-wal").exists() else "?immutable=1"
        with wrap_sqlite_errors(self.path):
            connection = sqlite3.connect(
                uri, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False, uri=True
            )
            [(version,)] = connection.execute("PRAGMA user_version")
            check_format_version(self.path, version, FORMAT_VERSION)
            connection.executescript(
                "PRAGMA trusted_schema = OFF; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; "
                f"PRAGMA cache_size = -{CACHE_SIZE_KIB}"
            )
        return connection

    def _get_max_detection_id(self) -> int:
        return int(self.execute("SELECT coalesce(max(id), -1) FROM people")[0][0])

    def _read_code_rows(self, first_id: int, last_id: int) -> list[Any]:
        query = "SELECT id, time, source, score, code FROM people WHERE id BETWEEN ? AND ?"
        return self.execute(query, first_id, last_id)

    def _find_problem(self, source: Source) -> SourceProblem | None:
        if source.is_obsolete():
            return None
        if source.problem and not source.digest:  # no frame of it could be read
            return source.problem
        staleness = self.get_staleness(source)
        kind: ProblemKind
        if staleness == "changed":
            kind, state = "changed", "has changed since it was indexed"
        elif not source.is_finished and self.has_frames(source):
            kind, state = "unfinished", "is unfinished: only its beginning is indexed"
        elif not source.is_finished:
            kind, state = "unread", "has not been read yet"
        elif staleness == "outdated":
            kind, state = "outdated", "was indexed by an earlier release, which may have misread it"
        else:
            return source.problem
        reason = f"{source.path} {state}. Index it again."
        if source.problem and kind == "unfinished":
            return source.problem._replace(kind=kind, reason=source.problem.reason or reason)
        return SourceProblem(str(source.path), kind, reason)


def _parse_source(row: Sequence[Any]) -> Source:
    source_id, encoded_path, size, modified, is_finished, *details = row
    format_version, digest, aliases, problem = details or (1, None, None, None)
    path = Path(os.fsdecode(encoded_path))
    if problem:
        kind, reason, gaps = json.loads(problem)
        problem = SourceProblem(str(path), kind, reason, [Gap(*gap) for gap in gaps])
    aliases = tuple(map(Path, json.loads(aliases))) if aliases else ()
    return Source(
        source_id, path, size, modified, bool(is_finished), format_version, digest, aliases, problem
    )


def _serialize_source(source: Source) -> tuple[object, ...]:
    aliases = json.dumps([str(alias) for alias in source.aliases]) if source.aliases else None
    problem = json.dumps(source.problem[1:]) if source.problem else None
    return source.id, os.fsencode(source.path), *source[2:-2], aliases, problem
