"""Top-k search for tracks, over a stream of frames or over an index."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from person_search.config.options import Filter
from person_search.errors import InputError
from person_search.evaluation.cbgm import Context
from person_search.evaluation.results import Results
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.index import Index
from person_search.retrieval.match_threshold import (
    COHORT_SIZE,
    SAMPLE_SIZE,
    GalleryStatistics,
    compute_likely_threshold,
)
from person_search.retrieval.simhash import SimilarityBounds
from person_search.retrieval.tracker import Track
from person_search.structures import FloatArray, IntArray, Match

# The sizes of the first batches of candidates. Each later batch doubles, up to the limit.
CODE_BATCH_SIZE = 2048
EMBEDDING_BATCH_SIZE = 64
MAX_BATCH_GROWTH = 64


class SearchRequest(NamedTuple):
    """A query, independent of any gallery.

    Attributes:
        embedding: The query's unit vector (D,).
        top_k: The number of tracks to return.
        weighted: Whether similarities are multiplied by detection scores.
        context: The query's context for CBGM re-scoring, if any.
        threshold: The model's match threshold. Without one, `likely` is None.
        impostor_mean: The mean impostor similarity at which `threshold` was calibrated.
    """

    embedding: FloatArray
    top_k: int
    weighted: bool
    context: Context | None = None
    threshold: float | None = None
    impostor_mean: float = 0

    @property
    def candidate_count(self) -> int:
        """The number of top tracks whose frames determine the result."""
        context_count = self.context.params.detections if self.context else 0
        return max(self.top_k, context_count, 0 if self.threshold is None else COHORT_SIZE)


class RankedMatch(NamedTuple):
    """A match, its frame, and its row among that frame's detections."""

    match: Match
    frame: FrameDetections
    row: int


def search_frames(
    request: SearchRequest,
    frames: Iterable[FrameDetections],
    gallery: GalleryStatistics | None = None,
) -> list[RankedMatch]:
    """Return the best detection of each of the top tracks, best first, in constant memory.

    Args:
        request: The query.
        frames: The gallery, or a subset that contains the best frames of its top tracks.
        gallery: The statistics of the whole gallery, if `frames` is a subset.
    """
    candidates, streamed = _select_candidate_frames(request, frames)
    if not candidates:
        return []
    ranked = _rank_tracks(request, candidates)
    if request.threshold is None:
        return ranked[: request.top_k]
    cohort = {id(frame): frame.people for _, frame, _ in ranked[:COHORT_SIZE]}
    similarities = [people.embeddings @ request.embedding for people in cohort.values()]
    threshold = compute_likely_threshold(
        request.threshold, gallery or streamed, similarities, request.impostor_mean
    )
    return [
        RankedMatch(replace(match, likely=match.similarity >= threshold), frame, row)
        for match, frame, row in ranked[: request.top_k]
    ]


def search_index(
    request: SearchRequest, index: Index, where: Filter, min_score: float
) -> list[RankedMatch]:
    """Return what `search_frames` would for an index's frames, reading few of its embeddings.

    Args:
        request: The query.
        index: The gallery.
        where: The sources and times to search.
        min_score: The detection score threshold, at least the index's own.
    """
    if min_score < index.settings.min_score:
        raise InputError(
            f"Expected `min_score` >= {index.settings.min_score:g}, with which {index.path} was "
            f"made, got `min_score={min_score:g}`."
        )
    tracks_by_source: dict[int, dict[int, Track]] = {}
    frames = []
    with index.transaction():
        scanner = _IndexScanner(index, request, where, min_score)
        for source_id, time in scanner.find_candidate_frames():
            source = index.get_source(source_id)
            assert source
            frame = index.get_frame_detections(
                source, time, tracks_by_source.setdefault(source_id, {})
            )
            frames.append(frame.filter_by_score(min_score))
        for source_id, tracks in tracks_by_source.items():
            for track_id, track in tracks.items():
                track.start, track.end = index.get_track_span(source_id, track_id, where.window)
    return search_frames(request, frames, scanner.statistics)


def _select_candidate_frames(
    request: SearchRequest, frames: Iterable[FrameDetections]
) -> tuple[list[FrameDetections], GalleryStatistics]:
    """Return the best frame of each top track, weighted, and the statistics of all frames."""
    best: dict[Track, tuple[float, FrameDetections]] = {}

    def get_top_tracks() -> dict[Track, tuple[float, FrameDetections]]:
        return dict(heapq.nlargest(request.candidate_count, best.items(), lambda item: item[1][0]))

    detection_count = 0
    sample: list[float] = []
    for frame in frames:
        if request.weighted:
            frame = frame._replace(people=frame.people.weighted())
        detection_count += len(frame.people)
        similarities = (frame.people.embeddings @ request.embedding).tolist()
        sample += similarities[: SAMPLE_SIZE - len(sample)]
        for track, similarity in zip(frame.tracks, similarities, strict=True):
            if track not in best or similarity > best[track][0]:
                best[track] = similarity, frame
        if len(best) > 2 * request.candidate_count:
            best = get_top_tracks()
    distinct_frames = {id(frame): frame for _, frame in get_top_tracks().values()}
    return list(distinct_frames.values()), GalleryStatistics(detection_count, np.array(sample))


def _rank_tracks(request: SearchRequest, frames: Sequence[FrameDetections]) -> list[RankedMatch]:
    results = Results.gather(
        [frame.source for frame in frames],
        [frame.people for frame in frames],
        request.embedding[None],
    )
    similarities = results.people.embeddings @ request.embedding
    if request.context:
        request.context.rescore(similarities, 0, results, np.arange(len(similarities)))
    detections = [(frame, row) for frame in frames for row in range(len(frame.people))]
    best: dict[Track, RankedMatch] = {}
    for position in np.argsort(-similarities, kind="stable"):
        frame, row = detections[position]
        track = frame.tracks[row]
        match = Match(
            frame.source,
            frame.time,
            tuple(frame.people.boxes[row].tolist()),
            float(similarities[position]),
            float(frame.people.scores[row]),
            track.start,
            track.end,
        )
        best.setdefault(track, RankedMatch(match, frame, row))
        if len(best) == request.candidate_count:
            break
    return list(best.values())


class _IndexScanner:
    """A three-stage cascade: Hamming bounds, asymmetric bounds, then exact similarities.

    Each stage passes on its candidates in descending order of their bounds, until no remaining
    bound exceeds the similarity of the k-th best track.
    """

    def __init__(
        self, index: Index, request: SearchRequest, where: Filter, min_score: float
    ) -> None:
        self._index = index
        self._request = request
        self._bounds = SimilarityBounds(request.embedding)
        self._shards = index.load_code_shards()
        self._shard_starts = np.cumsum([0, *(len(shard["id"]) for shard in self._shards)])
        # The best similarity and its time, by source id and track id.
        self._top_tracks: dict[tuple[int, int], tuple[float, float | None]] = {}
        self._min_similarity = -np.inf
        self._hamming_bounds = self._compute_hamming_bounds(where, min_score)
        self.statistics = self._compute_statistics()

    def find_candidate_frames(self) -> list[tuple[int, float | None]]:
        """Return the source id and time of the best frame of each top track."""
        for rows in self._iter_candidate_batches(self._hamming_bounds, CODE_BATCH_SIZE):
            detection_ids, bounds = self._compute_asymmetric_bounds(np.sort(rows))
            for positions in self._iter_candidate_batches(bounds, EMBEDDING_BATCH_SIZE):
                self._score_exactly(detection_ids[positions])
        frames = ((source_id, time) for (source_id, _), (_, time) in self._top_tracks.items())
        return list(dict.fromkeys(frames))

    def _compute_statistics(self) -> GalleryStatistics:
        rows = np.flatnonzero(self._hamming_bounds > -np.inf)
        similarities: list[float] = []
        if len(rows) and self._request.threshold is not None:
            detection_ids, _ = self._compute_asymmetric_bounds(rows[:SAMPLE_SIZE])
            _, similarities = self._read_similarities(detection_ids)
        return GalleryStatistics(len(rows), np.array(similarities))

    def _iter_candidate_batches(self, bounds: FloatArray, first_size: int) -> Iterator[IntArray]:
        """Yield positions in `bounds`, highest first, while any exceeds the rising threshold."""
        positions, size = np.arange(len(bounds)), first_size
        while len(positions):
            highest = bounds.argpartition(-min(size, len(positions)))[-size:]
            if len(batch := highest[bounds[highest] > self._min_similarity]):
                yield positions[batch]
            bounds[highest] = -np.inf
            remaining = (bounds > self._min_similarity).nonzero()[0]
            positions, bounds = positions[remaining], bounds[remaining]
            size = min(2 * size, MAX_BATCH_GROWTH * first_size)

    def _compute_hamming_bounds(self, where: Filter, min_score: float) -> FloatArray:
        """Return a bound (N,) for every detection, or -inf for one that is filtered out."""
        sources = self._index.list_sources() if where.source else []
        selected = where.select_sources(sources, lambda source: source.paths)
        source_ids = [source.id for source in selected]
        start, end = where.window
        all_bounds: list[FloatArray] = [np.zeros(0, np.float32)]
        for shard in self._shards:
            is_selected = shard["score"] >= min_score
            if where.has_time_range:
                is_selected &= (start <= shard["time"]) & (shard["time"] <= end)
            if source_ids:
                is_selected &= np.isin(shard["source"], source_ids)
            bounds = self._apply_weighting(
                self._bounds.compute_hamming_bounds(shard["code"]), shard["score"]
            )
            bounds[~is_selected] = -np.inf
            all_bounds.append(bounds)
        return np.concatenate(all_bounds)

    def _compute_asymmetric_bounds(self, rows: IntArray) -> tuple[IntArray, FloatArray]:
        """Return the detection ids and bounds of sorted `rows` of the concatenated shards."""
        groups = np.split(rows, rows.searchsorted(self._shard_starts[1:-1]))
        columns = []
        for shard, start, group in zip(self._shards, self._shard_starts, groups, strict=False):
            local = group - start
            columns.append((shard["id"][local], shard["score"][local], shard["code"].T[local]))
        detection_ids, scores, codes = map(np.concatenate, zip(*columns, strict=True))
        return detection_ids, self._apply_weighting(
            self._bounds.compute_asymmetric_bounds(codes), scores
        )

    def _read_similarities(self, detection_ids: IntArray) -> tuple[list[Any], list[float]]:
        """Return the rows of `Index.read_embeddings`, and their exact similarities."""
        rows, embeddings = self._index.read_embeddings(detection_ids)
        if not rows:
            return [], []
        scores = np.array([score for *_, score in rows])
        return rows, self._apply_weighting(embeddings @ self._request.embedding, scores).tolist()

    def _score_exactly(self, detection_ids: IntArray) -> None:
        rows, similarities = self._read_similarities(detection_ids)
        for (source_id, track_id, time, _), similarity in zip(rows, similarities, strict=True):
            key = source_id, track_id
            if similarity > self._top_tracks.get(key, (self._min_similarity,))[0]:
                self._top_tracks[key] = similarity, time
        count = self._request.candidate_count
        top_tracks = sorted(self._top_tracks.items(), key=lambda item: -item[1][0])[:count]
        self._top_tracks = dict(top_tracks)
        if len(top_tracks) == count:
            self._min_similarity = top_tracks[-1][1][0]

    def _apply_weighting(self, cosines: FloatArray, scores: FloatArray) -> FloatArray:
        return cosines * scores if self._request.weighted else cosines
