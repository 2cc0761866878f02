"""Search with the model.onnx beside this file, using only onnxruntime, numpy and OpenCV.

Usage: python search.py QUERY X1,Y1,X2,Y2 IMAGE...
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import

import cv2
import numpy as np
import onnxruntime

MIN_SCORE = 0.5
TOP_K = 10


class Model:
    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.settings = json.loads(
            self.session.get_modelmeta().custom_metadata_map["person_search"]
        )
        if self.settings["embed_crops"]:
            self.embedder = onnxruntime.InferenceSession(
                path.with_name("crop.onnx"), providers=["CPUExecutionProvider"]
            )

    def run(self, path: str, query_boxes: Any = ()) -> tuple[Any, ...]:
        """Return an image's boxes, scores and embeddings, and the embeddings of `query_boxes`."""
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        if image is None:
            sys.exit(f"Cannot read the image {path}.")
        frame = self._resize_frame(image)
        scale = np.tile(np.divide(frame.shape[1::-1], image.shape[1::-1]), 2)
        inputs = {
            "frame": frame,
            "query_boxes": np.reshape(query_boxes, (-1, 4)) * scale,
            "min_score": MIN_SCORE,
        }
        names = [graph_input.name for graph_input in self.session.get_inputs()]
        boxes, scores, *embeddings = self.session.run(
            None, {name: np.asarray(inputs[name], np.float32) for name in names}
        )
        boxes = boxes / scale
        if self.settings["embed_crops"]:
            embeddings = [self._embed_crops(image, rows) for rows in (boxes, query_boxes)]
        return boxes, scores, *embeddings

    def _embed_crops(self, image: Any, boxes: Any) -> Any:
        """Return the embeddings (N, D) of `boxes` (N, 4), cropped from the source image."""
        height, width = self.settings["crops"]
        embeddings = []
        for left, top, right, bottom in np.reshape(boxes, (-1, 4)).clip(min=0).round().astype(int):
            crop = image[top : max(bottom, top + 1), left : max(right, left + 1)]
            interpolation = cv2.INTER_AREA if len(crop) > height else cv2.INTER_LINEAR
            crop = cv2.resize(crop, (width, height), interpolation=interpolation)
            embeddings += self.embedder.run(None, {"crop": crop.astype(np.float32)})
        return np.reshape(embeddings, (-1, self.embedder.get_outputs()[0].shape[0]))

    def _resize_frame(self, image: Any) -> Any:
        """Return `image` at the network's input size."""
        frames, sides = self.settings["frames"], image.shape[1::-1]
        scale = min(frames["short_side"] / min(sides), frames["long_side"] / max(sides))
        if frames["resize"] == "torchvision":
            return cv2.resize(image.astype(np.float32), [max(1, int(s * scale)) for s in sides])
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        return cv2.resize(
            image, [max(1, round(s * scale)) for s in sides], interpolation=interpolation
        )


def main(query: str, box: str, *gallery: str) -> None:
    model = Model(Path(__file__).with_name("model.onnx"))
    *_, [query_embedding] = model.run(query, [float(side) for side in box.split(",")])
    matches = []
    for path in gallery:
        boxes, scores, embeddings, _ = model.run(path)
        weights = scores if model.settings["confidence_weighting"] else 1
        for similarity, match_box in zip(
            weights * (embeddings @ query_embedding), boxes, strict=True
        ):
            matches.append(
                {"source": path, "box": match_box.tolist(), "similarity": float(similarity)}
            )
    print(json.dumps(sorted(matches, key=lambda match: -match["similarity"])[:TOP_K], indent=2))


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
