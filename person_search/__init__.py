"""Given one box around a person, find that person in whole frames and video."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Before anything can import the hub's client or ONNX Runtime, which read these once.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
# torch then backs large tensors with huge pages, which spares a CPU most of its page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__version__ = "0.2.0"

# Imported on first use, so that `--help` and `score` never wait for torch.
_LAZY_IMPORTS = {
    "Backbone": "models.backbones",
    "BackboneConfig": "config.schema",
    "Detections": "api.results",
    "Embedder": "models.embedders",
    "EmbedderConfig": "config.schema",
    "Example": "api.query",
    "Filter": "config.options",
    "Index": "retrieval.index",
    "InputError": "errors",
    "Match": "structures",
    "Matches": "api.results",
    "Metrics": "evaluation.metrics",
    "Model": "api.model",
    "People": "structures",
    "PersonSearchDataset": "data.datasets.base",
    "ProcessError": "errors",
    "Protocol": "config.options",
    "Query": "structures",
    "Scene": "structures",
    "SearchMetrics": "evaluation.metrics",
    "TrainingError": "errors",
    "ablation": "api.studies",
    "adapt": "api.adaptation",
    "calibrate": "api.calibration",
    "convert": "api.tools",
    "create_dataset": "api.training",
    "create_model": "api.network",
    "demo": "api.tools",
    "export": "api.tools",
    "export_tracks": "api.track_export",
    "generate_scenes": "data.datasets.synthetic",
    "index": "api.indexing",
    "inspect": "api.tools",
    "load": "api.loading",
    "load_dataset": "data.datasets.registry",
    "optimize_for_cpu": "layers.cpu_kernels",
    "register_backbone": "models.backbones",
    "register_dataset": "data.datasets.registry",
    "register_embedder": "models.embedders",
    "remove": "api.indexing",
    "save_detections": "api.detection_files",
    "save_model": "api.network",
    "score": "api.tools",
    "serve": "web.app",
    "study": "api.studies",
    "train": "api.training",
}
__all__ = list(_LAZY_IMPORTS)

if TYPE_CHECKING:
    from person_search.api.adaptation import adapt as adapt
    from person_search.api.calibration import calibrate as calibrate
    from person_search.api.detection_files import save_detections as save_detections
    from person_search.api.indexing import index as index
    from person_search.api.indexing import remove as remove
    from person_search.api.loading import load as load
    from person_search.api.model import Model as Model
    from person_search.api.network import create_model as create_model
    from person_search.api.network import save_model as save_model
    from person_search.api.query import Example as Example
    from person_search.api.results import Detections as Detections
    from person_search.api.results import Matches as Matches
    from person_search.api.studies import ablation as ablation
    from person_search.api.studies import study as study
    from person_search.api.tools import convert as convert
    from person_search.api.tools import demo as demo
    from person_search.api.tools import export as export
    from person_search.api.tools import inspect as inspect
    from person_search.api.tools import score as score
    from person_search.api.track_export import export_tracks as export_tracks
    from person_search.api.training import create_dataset as create_dataset
    from person_search.api.training import train as train
    from person_search.config.options import Filter as Filter
    from person_search.config.options import Protocol as Protocol
    from person_search.config.schema import BackboneConfig as BackboneConfig
    from person_search.config.schema import EmbedderConfig as EmbedderConfig
    from person_search.data.datasets.base import PersonSearchDataset as PersonSearchDataset
    from person_search.data.datasets.registry import load_dataset as load_dataset
    from person_search.data.datasets.registry import register_dataset as register_dataset
    from person_search.data.datasets.synthetic import generate_scenes as generate_scenes
    from person_search.errors import InputError as InputError
    from person_search.errors import ProcessError as ProcessError
    from person_search.errors import TrainingError as TrainingError
    from person_search.evaluation.metrics import Metrics as Metrics
    from person_search.evaluation.metrics import SearchMetrics as SearchMetrics
    from person_search.layers.cpu_kernels import optimize_for_cpu as optimize_for_cpu
    from person_search.models.backbones import Backbone as Backbone
    from person_search.models.backbones import register_backbone as register_backbone
    from person_search.models.embedders import Embedder as Embedder
    from person_search.models.embedders import register_embedder as register_embedder
    from person_search.retrieval.index import Index as Index
    from person_search.structures import Match as Match
    from person_search.structures import People as People
    from person_search.structures import Query as Query
    from person_search.structures import Scene as Scene
    from person_search.web.app import serve as serve


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
