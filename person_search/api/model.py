"""`Model`, the entry point for detection, search and evaluation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from person_search.api.crops import evaluate_crops
from person_search.api.gallery import Footage, open_gallery, search_stored
from person_search.api.query import Example, QueryImage
from person_search.api.results import Detections, Matches
from person_search.config.options import MIN_SCORE, Filter, Protocol
from person_search.data.datasets.base import PersonSearchDataset
from person_search.data.datasets.registry import load_dataset
from person_search.errors import InputError, check_types
from person_search.evaluation.cbgm import WHOLE_GALLERY, Context
from person_search.evaluation.evaluator import MIN_SAVED_SCORE, inference_on_dataset
from person_search.evaluation.metrics import SearchMetrics, compute_metrics
from person_search.evaluation.protocol import build_trials
from person_search.evaluation.results import check_results_output
from person_search.inference.detectors import HogDetector, PrecomputedDetector
from person_search.inference.predictor import (
    Detector,
    JointDetector,
    JointPredictor,
    TwoStepPredictor,
)
from person_search.inference.protocols import Predictor
from person_search.media.frame_source import as_list
from person_search.media.image import Images, ImageSource, get_image_path, read_image
from person_search.media.problems import log_problems
from person_search.retrieval.index import Index
from person_search.retrieval.search import SearchRequest
from person_search.structures import FloatArray, People, Scene, l2_normalize
from person_search.utils import distributed
from person_search.utils.parallel import map_in_threads


class ModelInfo(NamedTuple):
    """The weights and the runtime that produce a model's embeddings.

    Attributes:
        fingerprint: The hash of the weights with any preprocessing options, or "histogram".
        path: The weights file or ONNX file.
        precision: The requested precision, or the one that `auto` selected.
        device: The torch device.
        threshold: The calibrated match threshold, if the weights have one.
        impostor_mean: The mean impostor similarity that `calibrate` measured with it.
    """

    fingerprint: str
    path: Path | None
    precision: str
    device: str
    threshold: float | None = None
    impostor_mean: float = 0

    def __str__(self) -> str:
        return f"{self.fingerprint} {self.device.partition(':')[0]} {self.precision}"


class Model:
    """Detects, embeds and searches for people. `load` creates one.

    An image is a path, a PIL image, an RGB array (H, W, 3) or a tensor (3, H, W).

    Attributes:
        info: The weights and the runtime.
        precision: The requested precision, or the one that `auto` selected.
        threshold: The match threshold, or None if the model has none.
        impostor_mean: The mean impostor similarity that `calibrate` measured, or else 0.
        min_height: The shortest person that it detects at several scales, or None at one scale.
        has_detector: Whether it can detect people, and not only embed boxes.
        load_for_index: If set, `resolve_for_index` calls it for an index of other weights. It
            returns the model to use for that index, or None to refuse the index.
    """

    def __init__(
        self,
        predictor: Predictor,
        info: ModelInfo,
        detector: Detector | None = None,
        weighting: bool | None = None,
    ) -> None:
        self._predictor = predictor
        self._detector = detector
        self._weighting = weighting
        self.info = info
        self.precision = info.precision
        self.threshold = info.threshold
        self.impostor_mean = info.impostor_mean
        self.has_detector = detector is not None or isinstance(predictor, JointPredictor)
        box_source = (
            detector.predictor if isinstance(detector, JointDetector) else detector or predictor
        )
        self.min_height = None
        if isinstance(box_source, JointPredictor):
            self.min_height = box_source.network.config.frames.min_height
        self.load_for_index: Callable[[Index], Model | None] | None = None

    @property
    def embedder(self) -> Predictor:
        """The predictor that embeds, without any separate detector."""
        return self._predictor

    @property
    def detector_path(self) -> Path | None:
        """The model file of a separate detector, if it has one."""
        return self._detector.weights_path if self._detector else None

    @property
    def detector_fingerprint(self) -> str:
        """What identifies the detector in an index, on any device and in any precision."""
        if self._detector is None:
            return self.info.fingerprint
        if isinstance(self._detector, JointDetector | HogDetector):  # the rest names the runtime
            return self._detector.fingerprint.split()[0]
        return self._detector.fingerprint

    def build_predictor(
        self, images: Iterable[ImageSource], scenes: Sequence[Scene] = ()
    ) -> tuple[Predictor, str]:
        """Return the predictor for `images`, and a fingerprint of all that its output depends on.

        Args:
            images: The images that it will see. Only precomputed detections iterate over them.
            scenes: Their annotations, if they belong to a dataset.
        """
        predictor, fingerprint, has_probabilities = copy(self._predictor), str(self.info), True
        if detector := self._detector:
            if isinstance(detector, PrecomputedDetector):
                detector = detector.bind_images(_get_paths(images), scenes)
            predictor = TwoStepPredictor(detector, predictor)
            has_probabilities = detector.probabilities
            fingerprint += f" behind {detector.fingerprint}"
        if self.min_height:
            fingerprint += f" from {self.min_height} px"
        if self._weighting and not has_probabilities:
            raise InputError(
                "This detector's scores are not probabilities. Leave out `weighting=True`."
            )
        is_weighted = predictor.weighted if self._weighting is None else self._weighting
        predictor.weighted = is_weighted and has_probabilities
        return predictor, f"{fingerprint} weighted" if predictor.weighted else fingerprint

    def resolve_for_index(self, index: Index, *, is_writing: bool = False) -> Model:
        """Return the model whose embeddings are comparable with those in `index`.

        That is this model, unless it is the default and an earlier default made the index.

        Args:
            index: An open index.
            is_writing: Whether detections will be added. A search detects people only in the
                query, so it checks only a detector that was chosen explicitly.

        Raises:
            InputError: Other weights or another detector made the index.
        """
        settings = index.settings
        if settings.model != self.info.fingerprint:
            if self.load_for_index and (model := self.load_for_index(index)):
                return model.resolve_for_index(index, is_writing=is_writing)
            raise InputError(
                f"{index.path} was made with another model ({settings.model}, not "
                f"{self.info.fingerprint}). Leave out `model`, or load the index's own."
            )
        is_checked = settings.detector and (is_writing or self._detector)
        if is_checked and settings.detector != self.detector_fingerprint:
            remedy = "Pass the same `detector`"
            if settings.detector == settings.model:
                remedy = "Leave out `detector`"
            raise InputError(
                f"{index.path} was made with another detector ({settings.detector}, not "
                f"{self.detector_fingerprint}). {remedy}, or make another index."
            )
        # An index of format 1 takes a chosen detector's `min_height` along with its fingerprint.
        is_new_detector = self._detector and not settings.detector
        if is_writing and not is_new_detector and settings.min_height != self.min_height:
            raise InputError(
                f"{index.path} was made with `min_height={settings.min_height}`, got "
                f"`min_height={self.min_height}`. Use the index's value, or make another index."
            )
        return self

    @check_types
    def find(self, frames: Iterable[ImageSource], min_score: float = MIN_SCORE) -> list[People]:
        """Detect and embed the people in images.

        Args:
            frames: The images. A generator is consumed a few items ahead.
            min_score: The detection score threshold.

        Returns:
            The people in each image, by descending score.
        """
        if isinstance(frames, str):
            raise InputError(f"Expected `frames` to be a list of images, got the str {frames!r}.")
        if isinstance(self._detector, PrecomputedDetector):  # it needs every path in advance
            frames = list(frames)
        predictor, _ = self.build_predictor(frames)

        def detect_people(frame: ImageSource) -> People:
            return predictor.encode_image(read_image(frame), get_image_path(frame)).detect(
                min_score
            )

        # Copied, because frames are read ahead and a camera's generator may reuse its buffer.
        copies = (get_image_path(frame) or read_image(frame).copy() for frame in frames)
        return list(map_in_threads(detect_people, copies))

    @check_types
    def embed(
        self,
        frame: ImageSource,
        boxes: Sequence[Sequence[float]] | FloatArray,
        time: float | None = None,
    ) -> FloatArray:
        """Embed given boxes, without detection.

        Args:
            frame: An image or a video.
            boxes: Corners (N, 4) as x1, y1, x2, y2 in pixels.
            time: The frame's time in seconds, if `frame` is a video.

        Returns:
            Unit vectors (N, D).
        """
        return QueryImage(self._predictor, frame, time).embed(boxes)

    @check_types
    def detect(
        self, images: Images, min_score: float = MIN_SCORE, rate: float | None = None
    ) -> Iterator[Detections]:
        """Detect and embed the people in images, videos and directories.

        Files that cannot be read in full are logged as warnings.

        Args:
            images: Any mix of images, videos and directories.
            min_score: The detection score threshold.
            rate: Frames to sample per second of video. The default is 2.

        Returns:
            An iterator with one item for each frame.
        """
        footage = Footage(images, rate, Filter())
        predictor, _ = self.build_predictor(footage.iter_media())
        frames = footage.extract_detections(predictor, min_score)
        return map(Detections.from_frame, frames)

    @check_types
    def search(
        self,
        query: ImageSource,
        gallery: Images | Index,
        *,
        box: Sequence[float] | None = None,
        person: int | None = None,
        time: float | None = None,
        also: Sequence[Example] = (),
        top: int = 10,
        min_score: float | None = None,
        context: bool = False,
        rate: float | None = None,
        where: Filter | None = None,
    ) -> Matches:
        """Find the people in a gallery who are most similar to one person in `query`.

        A query that contains one person, or is a crop of one, needs neither `box` nor `person`.

        Args:
            query: An image or a video.
            gallery: Any mix of images, videos and directories, or one index.
            box: The person's corners (x1, y1, x2, y2), in pixels.
            person: Instead of `box`, the person's rank among the query's detections, from 1.
            time: The query frame's time in seconds, if `query` is a video.
            also: Further views of the person. All embeddings are averaged.
            top: The number of matches to return.
            min_score: The detection score threshold. The default is 0.5, or the index's.
            context: Whether to re-score with the query's other people (CBGM).
            rate: Frames to sample per second of video. The default is 2, or the index's.
            where: The sources and times to search.

        Returns:
            The best detection of each of the `top` tracks, and the files not searched in full.
        """
        if top < 1:
            raise InputError(f"Expected `top` >= 1, got `top={top}`.")
        if box is not None and person is not None:
            raise InputError("Both `box` and `person` select the person. Pass one of them.")
        where = where or Filter()
        also = list(also)
        entries = [] if isinstance(gallery, Index) else as_list(gallery)
        detected_images = [query] if box is None or context else []
        with open_gallery(
            gallery if isinstance(gallery, Index) else entries, rate, where
        ) as opened:
            if isinstance(opened, Index):
                model = self.resolve_for_index(opened)
                predictor, _ = model.build_predictor(detected_images)
                default_min_score = opened.settings.min_score
                weighted = opened.settings.weighted if self._weighting is None else self._weighting
            else:
                model = self
                predictor, _ = self.build_predictor(chain(opened.iter_media(), detected_images))
                default_min_score, weighted = MIN_SCORE, predictor.weighted
            min_score = default_min_score if min_score is None else min_score
            image = QueryImage(predictor, query, time, min_score)
            query_box = image.select_person(person) if box is None else image.validate_box(box)
            views = [image.embed([query_box])]
            views += [model.embed(source, [corners], seconds) for source, corners, seconds in also]
            request = SearchRequest(
                l2_normalize(np.concatenate(views).sum(0)),
                top,
                weighted,
                Context.from_queries([(query_box, image.people)], WHOLE_GALLERY)
                if context
                else None,
                model.threshold,
                model.impostor_mean,
            )
            if isinstance(opened, Index):
                matches, media, problems = search_stored(request, opened, where, min_score)
                log_problems(problems)
            else:
                matches, media, problems = opened.search(request, predictor, min_score)
        input_paths = _get_paths([query, *(source for source, _, _ in also), *entries])
        return Matches(
            matches, media, image.pixels, tuple(query_box.tolist()), problems, input_paths
        )

    @check_types
    def evaluate(
        self,
        data: str | Path | PersonSearchDataset,
        protocol: Protocol | None = None,
        *,
        save_results: str | Path | None = None,
        rankings: str | Path | None = None,
    ) -> SearchMetrics:
        """Score the model on a dataset's test split.

        Args:
            data: The dataset, or its directory.
            protocol: The evaluation protocol. The default is the dataset's standard one.
            save_results: A results file to write, which `score` reads.
            rankings: On crops, a directory for an image of each query's top ten.

        Returns:
            `Metrics` on whole frames, and `SearchMetrics` on crops.
        """
        protocol = protocol or Protocol()
        dataset = data if isinstance(data, PersonSearchDataset) else load_dataset(data)
        if save_results:
            check_results_output(Path(save_results))
        on_crops = dataset.is_crop_dataset or protocol.crops
        if on_crops and self._detector:
            raise InputError("Crops need no detector. Leave out `detector`.")
        if rankings and not on_crops:
            raise InputError("`rankings` shows crops, so it needs `crops=True`.")
        with distributed.distributed_context(self.info.device):
            if distributed.get_rank():  # only rank 0 writes
                save_results = rankings = None
            if on_crops:
                return evaluate_crops(self._predictor, dataset, protocol, save_results, rankings)
            trials = build_trials(dataset, protocol)
            predictor, _ = self.build_predictor(
                [scene.path for scene in dataset.test], dataset.test
            )
            results = inference_on_dataset(
                predictor, dataset, min(protocol.min_score, MIN_SAVED_SCORE)
            ).detected
        if save_results:
            results.save(Path(save_results))
        return compute_metrics(results, dataset, trials, protocol)


def _get_paths(images: Iterable[ImageSource]) -> list[Path]:
    return [path for path in map(get_image_path, images) if path]
