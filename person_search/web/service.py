"""The operations behind the HTTP routes. Requests name footage by source id, never by path."""

import secrets
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from person_search.api.gallery import search_stored
from person_search.api.model import Model
from person_search.api.results import Matches
from person_search.config.options import Filter
from person_search.config.schema import Section
from person_search.errors import InputError
from person_search.media.frame_source import read_frame
from person_search.media.image import decode_image
from person_search.retrieval.index import Index, Source
from person_search.retrieval.search import SearchRequest
from person_search.structures import Box, FloatArray, ImageArray, l2_normalize
from person_search.visualization.reports import encode_data_url

MAX_UPLOAD_COUNT = 4
MAX_UPLOAD_PIXELS = 50_000_000

SourceId = Annotated[int, Field(ge=0, lt=2**63)]


class QueryBox(Section):
    """A box in an uploaded image, or in a source at a time."""

    box: Box
    upload: str | None = None
    source: SourceId = 0
    time: float | None = None


class SearchQuery(Section):
    """Boxes of one person, whose embeddings are averaged, and the part of the index to search."""

    picks: Annotated[list[QueryBox], Field(min_length=1, max_length=50)]
    top: Annotated[int, Field(ge=1, le=500)] = 24
    source: SourceId | None = None
    after: float | None = None
    before: float | None = None


class SearchService:
    """Browses and searches `index` with `model`."""

    def __init__(self, index: Index, model: Model) -> None:
        self._index = index
        self._model = model.resolve_for_index(index)
        self._uploads: dict[str, ImageArray] = {}  # never written to disk

    def list_sources(self) -> list[dict[str, Any]]:
        """Return the id, path and last time of each source that has frames."""
        end_times = self._index.get_end_times()
        return [
            {"id": source.id, "path": str(source.path), "end": end_times[source.id]}
            for source in self._index.list_sources()
            if source.id in end_times
        ]

    def list_problems(self) -> list[dict[str, Any]]:
        """Return the files that are not in the index in full."""
        return [problem.to_dict() for problem in self._index.list_problems()]

    def get_frame(self, source_id: int, time: float | None) -> dict[str, Any]:
        """Return the people in the last stored frame at or before `time`, and adjacent times."""
        source = self._get_source(source_id)
        previous_time, time, next_time = self._index.get_adjacent_times(source, time)
        frame = self._index.get_frame_detections(source, time)
        people = [
            {"box": box, "thumbnail": encode_data_url("jpeg", jpeg)}
            for box, jpeg in zip(frame.people.boxes.tolist(), frame.thumbnails, strict=True)
        ]
        return {
            "time": time,
            "previous": previous_time,
            "next": next_time,
            "available": self._index.has_footage(source),
            "people": people,
        }

    def read_image(self, source_id: int, time: float | None, upload: str | None) -> ImageArray:
        """Return the pixels of an upload, or else of an unchanged source at `time`."""
        if upload is not None:
            if (pixels := self._uploads.get(upload)) is None:
                raise InputError("That upload has expired. Upload the image again.")
            return pixels
        source = self._get_source(source_id)
        if not (self._index.has_footage(source) and self._index.has_frames(source)):
            raise InputError("That file has moved or changed since it was indexed.")
        return read_frame(source.path, time)

    def add_upload(self, content: bytes) -> dict[str, Any]:
        """Keep an encoded image in memory, and return its id and the boxes of its people."""
        upload_id, pixels = secrets.token_hex(8), decode_image(content, "upload", MAX_UPLOAD_PIXELS)
        self._uploads = dict([*self._uploads.items(), (upload_id, pixels)][-MAX_UPLOAD_COUNT:])
        # A crop model detects nobody, but the user can still drag a box.
        boxes = self._model.find([pixels])[0].boxes.tolist() if self._model.has_detector else []
        return {"upload": upload_id, "people": [{"box": box} for box in boxes]}

    def search(self, query: SearchQuery) -> Matches:
        """Return the best matches for `query`."""
        embeddings, images, boxes = zip(*map(self._embed_box, query.picks), strict=True)
        paths = [] if query.source is None else [str(self._get_source(query.source).path)]
        where = Filter(source=paths, after=query.after, before=query.before)
        settings = self._index.settings
        embedding = l2_normalize(np.sum(embeddings, 0))
        request = SearchRequest(
            embedding,
            query.top,
            settings.weighted,
            None,
            self._model.threshold,
            self._model.impostor_mean,
        )
        matches, media, problems = search_stored(request, self._index, where, settings.min_score)
        return Matches(matches, media, images[0], boxes[0], problems)

    def list_matches(self, query: SearchQuery) -> list[dict[str, Any]]:
        """Return the best matches as JSON, with their source ids, track ids and thumbnails."""
        matches = self.search(query)
        rows = []
        for match, media in zip(matches, matches.media, strict=True):
            if source := self._index.get_source(match.source):
                thumbnail = encode_data_url("jpeg", media.thumbnail)
                rows.append(
                    asdict(match)
                    | {"id": source.id, "track": media.track_id, "thumbnail": thumbnail}
                )
        return rows

    def _embed_box(self, query: QueryBox) -> tuple[FloatArray, ImageArray, Box]:
        """Return a box's embedding, and an image with a box. A stored person needs no footage."""
        if query.upload is None:
            frame = self._index.get_frame_detections(self._get_source(query.source), query.time)
            for row, box in enumerate(frame.people.boxes.tolist()):
                if tuple(box) == query.box:
                    crop = decode_image(frame.thumbnails[row], f"stored for {frame.source}")
                    return frame.people.embeddings[row], crop, (0, 0, crop.shape[1], len(crop))
        pixels = self.read_image(query.source, query.time, query.upload)
        return self._model.embed(pixels, [query.box])[0], pixels, query.box

    def _get_source(self, source_id: int) -> Source:
        if not (source := self._index.get_source(source_id)):
            raise InputError(f"The index has no source {source_id}. Reload the page.")
        return source
