"""Reading ONNX files from other tools, and running them on batches of images."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from person_search.errors import InputError, check_file_size, is_out_of_memory
from person_search.structures import FloatArray
from person_search.utils.file_io import hash_bytes

MAX_GRAPH_BYTES = 2**31 - 1  # protobuf's limit
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def create_session(graph: bytes, thread_count: int) -> onnxruntime.InferenceSession:
    """Return a CPU session for a serialized graph."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Its idle threads would otherwise take the cores from torch, and from other frames.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def read_graph(path: Path) -> bytes:
    """Return the serialized graph at `path`, with any external tensor data embedded."""
    if not path.is_file():
        raise InputError(f"There is no ONNX file at {path}.")
    check_file_size(path, MAX_GRAPH_BYTES)
    content = path.read_bytes()
    try:
        model = onnx.load_from_string(content)
        size = model.ByteSize()
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
        # A self-contained file keeps its bytes, so its hash does not depend on the serializer.
        return content if model.ByteSize() == size else bytes(model.SerializeToString())
    except Exception as error:  # protobuf and onnx each have exception types of their own
        raise InputError(f"Cannot read {path} as an ONNX graph: {error}") from error


class OnnxGraph:
    """A graph whose only input is a batch of images (N, 3, H, W).

    Attributes:
        path: The file.
        fingerprint: The hash of the graph with its tensors.
        metadata: The file's metadata properties.
        batch_size: N, or None if it is dynamic.
        image_size: (H, W), or None if either is dynamic.
        precision: "fp32" or "fp16", the type of its input.
    """

    def __init__(self, path: Path) -> None:
        content = read_graph(path)
        try:
            self._session = create_session(content, torch.get_num_threads())
        except Exception as error:  # ONNX Runtime's exception types have no common base
            raise InputError(f"ONNX Runtime cannot load {path}: {error}") from error
        inputs = self._session.get_inputs()
        shape = [size if isinstance(size, int) else None for item in inputs for size in item.shape]
        is_image_batch = len(inputs) == 1 and len(shape) == 4 and shape[1] in (3, None)
        if not is_image_batch or inputs[0].type not in INPUT_DTYPES:
            actual = ", ".join(f"{item.name}: {item.type} {item.shape}" for item in inputs)
            raise InputError(
                f"Expected {path} to have one float input of shape (N, 3, H, W), got {actual}. "
                "For a model that person_search exported, pass its weights file instead."
            )
        self._input = inputs[0]
        self._output_name = self._session.get_outputs()[0].name
        self.path = path
        self.fingerprint = hash_bytes(content)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.batch_size, _, height, width = shape
        self.image_size = (height, width) if height and width else None
        self.precision = "fp16" if INPUT_DTYPES[self._input.type] == np.float16 else "fp32"

    def __call__(self, images: FloatArray) -> FloatArray:
        """Return the first output (N, ...) for any N >= 1, padding to a fixed batch size."""
        count, batch_size = len(images), self.batch_size or len(images)
        padded: FloatArray = np.zeros(
            (count + -count % batch_size, *images.shape[1:]), INPUT_DTYPES[self._input.type]
        )
        padded[:count] = images
        try:
            outputs = [
                self._session.run([self._output_name], {self._input.name: batch})[0]
                for batch in np.split(padded, len(padded) // batch_size)
            ]
            return np.concatenate(outputs, dtype=np.float32)[:count]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.path} fails on an input of shape {padded[:batch_size].shape}: {error}"
            ) from error
