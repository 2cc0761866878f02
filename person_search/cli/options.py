"""Options that several commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import person_search
from person_search.config.options import Filter, Normalization, Precision, Protocol
from person_search.utils.file_io import is_index

Json = Annotated[bool, Parameter(name="--json", help="Print only JSON on standard output.")]
Data = Annotated[Path, Parameter(help="The dataset directory. Its format is detected.")]
MinScore = Annotated[float, Parameter(help="Keep detections that score at least this.")]
Rate = Annotated[float | None, Parameter(help="Video frames to sample per second (2).")]
StringList = Annotated[list[str] | None, Parameter(json_list=False)]
Assignments = Annotated[
    StringList,
    Parameter(name="--set", help="Override a recipe key, as KEY=VALUE. May be repeated."),
]
Weighting = Annotated[
    bool | None,
    Parameter(
        negative="--no-weighting",
        help="Multiply gallery similarities by detection scores. By default the model decides.",
    ),
]
MinHeight = Annotated[
    int | None,
    Parameter(
        help="The height in pixels of the shortest people to detect (60 for the shipped models). "
        "A larger value is faster on large frames."
    ),
]
NormalizationOption = Annotated[
    Normalization | None,
    Parameter(help="The input that an ONNX embedder expects, by the tool that exported it."),
]
CropSize = Annotated[
    tuple[int, int] | None,
    Parameter(help="The height and width of crops, for an ONNX embedder that does not fix them."),
]
FilterOptions = Annotated[Filter, Parameter(name="*", group="Filter")]
ProtocolOptions = Annotated[Protocol, Parameter(name="*", group="Protocol")]


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Device and precision.

    Attributes:
        device: cpu, cuda or cuda:N. auto selects a GPU if one is available.
        precision: auto trains in fp32, and infers in the fastest precision that keeps accuracy.
    """

    device: str = "auto"
    precision: Precision = "auto"


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelOptions(RuntimeOptions):
    """Model selection.

    Attributes:
        model: A model's name, a weights file, a run directory, an ONNX embedder, or histogram.
        detector: A detector to use instead of the model's: a joint model, a YOLO ONNX file,
            `torchvision/NAME[:FILE]`, a hub detector, a detections file, a dataset directory, hog,
            mot-public or ground-truth.
    """

    model: str | None = None
    detector: str | None = None
    weighting: Weighting = None
    min_height: MinHeight = None
    normalization: NormalizationOption = None
    crop_size: CropSize = None

    def load(self, path: Path | None = None) -> person_search.Model:
        """Load the model. If none is named and `path` is an index, load the index's."""
        index_path = path if path and is_index(path) else None
        options = asdict(self)
        return person_search.load(options.pop("model") or index_path, **options)


DEFAULT_RUNTIME, DEFAULT_MODEL, DEFAULT_PROTOCOL = RuntimeOptions(), ModelOptions(), Protocol()
DEFAULT_FILTER = Filter()
