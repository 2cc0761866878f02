"""The run directory and its checkpoint."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import yaml

from person_search.config.loader import flatten_config, load_recipe
from person_search.config.schema import Recipe
from person_search.data.datasets.base import hash_annotations
from person_search.errors import InputError, check_format_version
from person_search.models.base import BaseNetwork
from person_search.models.migration import (
    V1_LOSS_NAMES,
    get_v1_parameter_names,
    migrate_model_settings,
    migrate_state_dict,
)
from person_search.models.weights import RUN_WEIGHTS
from person_search.structures import Scene
from person_search.utils.file_io import atomic_write, lock_directory

METADATA_VERSION = 1
CHECKPOINT_VERSION = 2


class RunDirectory:
    """The files of one training run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_path = path / "run.json"
        self.config_path = path / "config.yaml"
        self.checkpoint_path = path / "checkpoint.pt"
        self.weights_path = path / RUN_WEIGHTS
        self.best_weights_path = path / "best.safetensors"

    @contextmanager
    def acquire(self, recipe: Recipe, scenes: Sequence[Scene]) -> Iterator[None]:
        """Lock the directory, which must be new, empty, or a run of `recipe` on `scenes`."""
        has_other_files = not self.metadata_path.exists() and any(self.path.glob("[!.]*"))
        if self.path.is_file() or has_other_files:
            raise InputError(f"{self.path} exists and is not a run directory. Choose a new `out`.")
        self.path.mkdir(parents=True, exist_ok=True)
        busy_message = (
            f"Another process is training in {self.path}. Stop it, or choose a new `out`."
        )
        with lock_directory(self.path / ".lock", busy_message):
            # A run that failed before its first checkpoint has no state, so it can be replaced.
            if self.checkpoint_path.exists() or self.weights_path.exists():
                self._check_same_run(recipe, scenes)
            else:
                self._write_metadata(recipe, scenes)
            yield

    def was_trained_on(self, scenes: Sequence[Scene]) -> bool:
        """Return whether the directory contains a run on `scenes`."""
        path = self.metadata_path
        return path.is_file() and json.loads(path.read_bytes())["data"] == hash_annotations(scenes)

    def get_snapshot_path(self, index: int) -> Path:
        return self.path / "snapshots" / f"{index:04}.safetensors"

    def list_snapshots(self) -> list[Path]:
        return sorted(self.get_snapshot_path(0).parent.glob("[0-9]*.safetensors"))

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Serialised in memory first, because torch's file writer hides the errno of a full disk.
        torch.save(checkpoint | {"version": CHECKPOINT_VERSION}, buffer := io.BytesIO())
        with atomic_write(self.checkpoint_path) as file:
            file.write(buffer.getbuffer())

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the checkpoint as it is stored, or None for a new run."""
        path = self.checkpoint_path
        if not path.exists():
            if self.weights_path.exists():
                raise InputError(f"{self.path} has weights but no checkpoint. Choose a new `out`.")
            return None
        try:
            checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        except (UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise InputError(f"{path} is damaged. Restore it, or choose a new `out`.") from error
        check_format_version(path, checkpoint["version"], CHECKPOINT_VERSION)
        return checkpoint

    def _write_metadata(self, recipe: Recipe, scenes: Sequence[Scene]) -> None:
        metadata = {"version": METADATA_VERSION, "data": hash_annotations(scenes)}
        with atomic_write(self.metadata_path) as file:
            file.write(json.dumps(metadata).encode())
        with atomic_write(self.config_path) as file:
            file.write(yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False).encode())

    def _check_same_run(self, recipe: Recipe, scenes: Sequence[Scene]) -> None:
        metadata = json.loads(self.metadata_path.read_bytes())
        check_format_version(self.metadata_path, metadata["version"], METADATA_VERSION)
        settings = load_recipe(self.config_path).model_dump()
        stored = flatten_config(settings | {"model": migrate_model_settings(settings["model"])})
        requested = flatten_config(recipe.model_dump())
        for key in requested | stored:
            if stored.get(key) != requested.get(key):
                raise InputError(
                    f"{self.path} contains a different run: its {key} is {stored.get(key)}, not "
                    f"{requested.get(key)}. Choose a new `out`, or resume with {self.config_path} "
                    "as the recipe."
                )
        if not self.was_trained_on(scenes):
            raise InputError(f"{self.path} contains a run on different data. Choose a new `out`.")


def migrate_checkpoint(checkpoint: dict[str, Any], network: BaseNetwork) -> dict[str, Any]:
    """Return a checkpoint of `network` in the current format.

    Version 1 has other tensor and loss names, and its optimiser state is positional.
    """
    if checkpoint["version"] == CHECKPOINT_VERSION:
        return checkpoint
    criterion = {f"criterion.{key}": tensor for key, tensor in checkpoint["criterion"].items()}
    optimizer = checkpoint["optimizer"]
    groups = zip(get_v1_parameter_names(network), optimizer["param_groups"], strict=True)
    return {
        "network": migrate_state_dict(checkpoint["network"] | criterion),
        "threshold": checkpoint["threshold"],
        "weight_average": {},
        "teacher_fingerprint": None,
        "optimizer": {
            name: optimizer["state"][index]
            for names, group in groups
            for name, index in zip(names, group["params"], strict=True)
            if index in optimizer["state"]
        },
        "scaler": checkpoint["scaler"],
        "state": checkpoint["position"],
        "global_batch_size": checkpoint["pictures"],
        "history": [
            {V1_LOSS_NAMES.get(name, name): value for name, value in row.items()}
            for row in checkpoint["history"]
        ],
        "validation_history": [],
    }
