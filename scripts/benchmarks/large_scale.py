"""Jobs on an hour of video and on an index of millions, both synthesised from real frames."""

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

import person_search
from benchmarks.timing import dispatch_job, time_calls
from person_search.config.options import MIN_SCORE, RATE, Filter
from person_search.media.image import read_image
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.index import Index, IndexSettings
from person_search.retrieval.indexer import open_for_writing
from person_search.retrieval.search import SearchRequest, search_index
from person_search.retrieval.tracker import Track
from person_search.structures import FloatArray, People, l2_normalize

FPS = 30
CLIP_SECONDS = 4
BIT_RATE = 6_000_000
FRAMES_PER_IMAGE = 6
PAN_PIXELS_PER_FRAME = 2

PEOPLE_PER_FRAME = 50
FRAMES_PER_TRACK = 10
TRACKS_PER_SOURCE = 10_000
SOURCES_PER_IDENTITY = 5
POOL_SIZE = 10_000
QUERY_COUNT = 40
RECALL_QUERY_COUNT = 20
RECALL_TOP_K = 100
CHUNK_ROWS = 20_000


def write_video(path: str, minutes: str, *frames: str) -> tuple[list[float], Any]:
    """Write an H.264 video that repeats a short pan over `frames`."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast", "g": str(2 * FPS)})
        images, packets = [read_image(frame) for frame in frames], []
        codec = stream.codec_context
        (codec.height, codec.width), codec.bit_rate = images[0].shape[:2], BIT_RATE
        for number in range(FPS * CLIP_SECONDS):
            pixels = np.roll(
                images[number // FRAMES_PER_IMAGE % len(images)], PAN_PIXELS_PER_FRAME * number, 1
            )
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels))
        packets += stream.encode()
        for start in range(0, FPS * 60 * int(minutes), FPS * CLIP_SECONDS):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.is_keyframe = stream, packet.is_keyframe
                copy.time_base = Fraction(1, FPS)
                copy.pts, copy.dts = start + (packet.pts or 0), start + (packet.dts or 0)
                container.mux(copy)
    return [], None


class EmbeddingSampler:
    """Samples synthetic embeddings with the second moments of a model's real ones."""

    def __init__(self, model: person_search.Model, frames: tuple[str, ...]) -> None:
        embeddings = np.concatenate([people.embeddings for people in model.find(frames)])
        self.rng = np.random.default_rng(0)
        weights = self.rng.standard_normal((POOL_SIZE, len(embeddings)), np.float32)
        self.pool = l2_normalize(weights @ embeddings)

    def add_noise(self, embeddings: FloatArray, scale: float) -> FloatArray:
        noise = self.pool[self.rng.integers(POOL_SIZE, size=len(embeddings))]
        return l2_normalize(embeddings + scale * noise)

    def sample_identities(self, count: int) -> FloatArray:
        return self.add_noise(self.pool[self.rng.integers(POOL_SIZE, size=count)], 3)


def write_index(path: str, weights: str, count: str, *frames: str) -> tuple[list[float], Any]:
    """Write `count` detections. An identity's cosine is 0.8 within a track, and 0.55 across."""
    model = person_search.load(weights, device="cpu")
    sampler = EmbeddingSampler(model, frames)
    settings = IndexSettings(model.info.fingerprint, False, RATE, MIN_SCORE)
    with open_for_writing(Path(path), settings, model.info.path) as index:
        for number in range(int(count) // (TRACKS_PER_SOURCE * FRAMES_PER_TRACK)):
            if number % SOURCES_PER_IDENTITY == 0:
                identities = sampler.sample_identities(TRACKS_PER_SOURCE)
            with index.transaction():
                source_id = index.add_source(Path(f"/{number}.mp4")).id
                index.execute("UPDATE sources SET finished = 1 WHERE id = ?", source_id)
                for frame in _generate_frames(sampler, identities):
                    index.add_frame(source_id, frame)
    return [], None


def time_queries(path: str, top_k: str, *frames: str) -> tuple[list[float], Any]:
    """Return the seconds for each query, after one warm-up query."""
    with Index(path) as index:
        queries = list(_get_queries(index, frames))
        seconds, _ = time_calls(partial(_search, index, int(top_k)), queries[:1] + queries)
    return seconds[1:], None


def measure_recall(path: str, *frames: str) -> tuple[list[float], Any]:
    """Return the fraction of the exact top 100 tracks that a search returns."""
    with Index(path) as index:
        queries = _get_queries(index, frames)[:: QUERY_COUNT // RECALL_QUERY_COUNT]
        similarities, track_ids = [], []
        [(max_id,)] = index.execute("SELECT max(id) FROM people")
        for start in range(1, max_id + 1, CHUNK_ROWS):
            rows = index.execute(
                "SELECT source, track, vector FROM people JOIN embeddings USING (id) "
                "WHERE id >= ? AND id < ?",
                start,
                start + CHUNK_ROWS,
            )
            similarities.append(_decode_embeddings([row[2] for row in rows]) @ queries.T)
            track_ids += [source * TRACKS_PER_SOURCE + track for source, track, _ in rows]
        best = np.full((max(track_ids) + 1, len(queries)), -np.inf, np.float32)
        np.maximum.at(best, track_ids, np.concatenate(similarities))
        thresholds = np.sort(best, 0)[-RECALL_TOP_K] - 1e-6
        actual = np.array([_search(index, RECALL_TOP_K, query) for query in queries])
    return [], np.mean(actual >= thresholds[:, None])


def _generate_frames(
    sampler: EmbeddingSampler, identities: FloatArray
) -> Iterator[FrameDetections]:
    """Yield the frames of one video, in which each of the `identities` has one track."""
    count = PEOPLE_PER_FRAME
    boxes = np.tile(np.array([0, 0, 20, 50], np.float32), (count, 1))
    for start in range(0, len(identities), count):
        centroids = sampler.add_noise(identities[start : start + count], 0.67)
        tracks = [Track(start + row, None, None) for row in range(count)]
        for step in range(FRAMES_PER_TRACK):
            people = People(boxes, np.ones(count), sampler.add_noise(centroids, 0.5))
            time = (start // count * FRAMES_PER_TRACK + step) / RATE
            yield FrameDetections("", time, people, tracks, [b""] * count)


def _get_queries(index: Index, frames: tuple[str, ...]) -> FloatArray:
    """Return stored embeddings, followed by as many of real people who are not in the index."""
    count = QUERY_COUNT // 2
    detections = person_search.load(index.path, device="cpu").find(frames[:: len(frames) // 10 + 1])
    absent = np.concatenate([people.embeddings for people in detections])[:count]
    blobs = [
        index.execute("SELECT vector FROM embeddings WHERE id = ?", 1 + 4999 * number)[0][0]
        for number in range(count)
    ]
    return np.concatenate([_decode_embeddings(blobs), absent])


def _decode_embeddings(blobs: list[bytes]) -> FloatArray:
    return np.frombuffer(b"".join(blobs), "<f2").reshape(len(blobs), -1).astype(np.float32)


def _search(index: Index, top_k: int, query: FloatArray) -> list[float]:
    results = search_index(SearchRequest(query, top_k, False), index, Filter(), MIN_SCORE)
    return [result.match.similarity for result in results]


if __name__ == "__main__":
    dispatch_job(write_video, write_index, time_queries, measure_recall)
