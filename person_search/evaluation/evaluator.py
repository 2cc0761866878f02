"""Inference over a test set."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from person_search.data.datasets.base import PersonSearchDataset, require_frames
from person_search.evaluation.reid_metrics import get_gallery_frames
from person_search.evaluation.results import Results
from person_search.inference.protocols import Predictor
from person_search.media.image import crop_image, read_image
from person_search.structures import FloatArray, People, l2_normalize
from person_search.utils.parallel import map_distributed

# Results keep low-scoring detections, so that they can be scored again at a lower threshold.
MIN_SAVED_SCORE = 0.05
IMAGES_PER_CHUNK = 64  # whose crops are embedded in one call


class InferenceOutput(NamedTuple):
    detected: Results
    embedded: list[Results]  # the embeddings of each given set of boxes


class _FrameOutput(NamedTuple):
    detected: People
    embedded: list[People]
    query_embeddings: dict[int, FloatArray]


def inference_on_dataset(
    predictor: Predictor,
    dataset: PersonSearchDataset,
    min_score: float | None,
    box_sets: Sequence[Sequence[FloatArray]] = (),
) -> InferenceOutput:
    """Encode each test frame once, and embed its detections and its queries.

    Args:
        predictor: The model.
        dataset: The dataset whose test frames are processed.
        min_score: The detection score threshold, or None to skip detection.
        box_sets: Further boxes to embed. Each set has an array (N, 4) for every test frame.
    """
    require_frames(dataset.test)
    queries_by_frame = defaultdict(list)
    for index, query in enumerate(dataset.queries):
        queries_by_frame[query.frame].append(index)

    def process_frame(frame: int) -> _FrameOutput:
        scene, query_indices = dataset.test[frame], queries_by_frame[frame]
        features = predictor.encode_image(read_image(scene.path), scene.path)

        def embed_boxes(boxes: FloatArray) -> People:
            return People(boxes, np.ones(len(boxes), np.float32), features.embed(boxes))

        people = embed_boxes(scene.boxes[:0]) if min_score is None else features.detect(min_score)
        query_boxes = np.array([dataset.queries[index].box for index in query_indices])
        query_embeddings = features.embed(query_boxes) if query_indices else np.empty(0)
        return _FrameOutput(
            people.weighted() if predictor.weighted else people,
            [embed_boxes(box_set[frame]) for box_set in box_sets],
            dict(zip(query_indices, query_embeddings, strict=True)),
        )

    outputs = map_distributed(process_frame, range(len(dataset.test)), "Test frames")
    names = [scene.name for scene in dataset.test]
    embeddings = dict(item for output in outputs for item in output.query_embeddings.items())
    queries = np.array([embeddings[index] for index in range(len(dataset.queries))])
    columns = zip(*((output.detected, *output.embedded) for output in outputs), strict=True)
    detected, *embedded = (Results.gather(names, column, queries) for column in columns)
    return InferenceOutput(detected, embedded)


def inference_on_crops(
    predictor: Predictor, dataset: PersonSearchDataset, *, euclidean: bool
) -> Results:
    """Embed the query and gallery crops, such that dot products rank the gallery.

    The ranking is by Euclidean distance if `euclidean`, and otherwise by cosine similarity.
    """
    require_frames(dataset.test)
    gallery_frames = get_gallery_frames(dataset)
    gallery_boxes = [dataset.test[frame].boxes for frame in gallery_frames]
    requests = [(query.frame, query.box[None]) for query in dataset.queries]
    requests += zip(gallery_frames, gallery_boxes, strict=True)

    def embed_chunk(start: int) -> FloatArray:
        crops = []
        for frame, boxes in requests[start : start + IMAGES_PER_CHUNK]:
            pixels = read_image(dataset.test[frame].path)
            crops += [crop_image(pixels, box).copy() for box in boxes]  # a view keeps its frame
        return predictor.embed_crops(crops)

    starts = range(0, len(requests), IMAGES_PER_CHUNK)
    embeddings = np.concatenate(map_distributed(embed_chunk, starts, "Test images"))
    if not euclidean:
        embeddings = l2_normalize(embeddings)
    queries, gallery = np.split(embeddings, [len(dataset.queries)])
    if euclidean:  # q·g - |g|²/2 decreases with the distance from q to g
        queries = np.pad(queries, ((0, 0), (0, 1)), constant_values=1)
        gallery = np.hstack([gallery, -np.square(gallery).sum(1, keepdims=True) / 2])
    people = People(np.concatenate(gallery_boxes), np.ones(len(gallery), np.float32), gallery)
    frames = np.repeat(gallery_frames, [len(boxes) for boxes in gallery_boxes])
    return Results([scene.name for scene in dataset.test], frames, people, queries)
