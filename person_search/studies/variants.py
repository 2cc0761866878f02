"""Ablation lists: named recipe variants, read from YAML."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, ValidationError

from person_search.config.loader import RawConfig, flatten_config, load_recipe, read_yaml
from person_search.config.schema import Recipe, Section
from person_search.errors import InputError, format_suggestion

# These keys only affect inference, so variants that differ only in them share a run.
INFERENCE_ONLY_KEYS = "model.embedder.feature", "model.distance"
CURVE_SNAPSHOT_COUNT = 3


class SeparateTraining(Section):
    """The training data of an embedder that is trained separately from the detector."""

    boxes: Literal["annotated", "detected"] = "annotated"
    background: bool = False  # add false positives as one extra class
    unlabelled: bool = False  # add the unlabelled people as one extra class


class _VariantConfig(Section):
    model_config = ConfigDict(extra="allow")  # the other keys are recipe overrides

    after: str | None = None
    curve: bool = False
    separate: SeparateTraining | None = None


class _AblationConfig(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    title: str
    base: str
    variants: dict[str, _VariantConfig] = Field(min_length=1)


class Variant(NamedTuple):
    name: str
    after: str  # the variant that it modifies, and its baseline
    train_recipe: Recipe
    test_recipe: Recipe
    separate: SeparateTraining | None


def get_built_in_lists() -> dict[str, Path]:
    directory = Path(str(files("person_search.configs").joinpath("ablations")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def load_variants(
    source: str | Path, base: str | Path | None, overrides: Mapping[str, Any]
) -> tuple[str, list[Variant]]:
    """Return a list's title and variants, each applied on top of `base` with `overrides`."""
    path = get_built_in_lists().get(str(source), Path(source))
    if not path.is_file():
        suggestion = format_suggestion(str(source), get_built_in_lists())
        raise InputError(f"`variants={source}` is not a built-in list or a YAML file. {suggestion}")
    try:
        config = _AblationConfig.model_validate(read_yaml(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path} is not an ablation list: {'.'.join(map(str, problem['loc']))}: "
            f"{problem['msg']}. Expected a title, a base and variants."
        ) from error
    sibling_path = path.parent / config.base
    base = base or (sibling_path if sibling_path.is_file() else config.base)
    first_name = next(iter(config.variants))
    changes: dict[str, RawConfig] = {}
    variants = []
    for name, entry in config.variants.items():
        if (after := entry.after or first_name) not in (*changes, name):
            raise InputError(f"In {path}, '{name}' comes after '{after}', which is not above it.")
        changes[name] = changes.get(after, {}) | flatten_config(entry.model_extra or {})
        test_overrides = flatten_config(dict(overrides)) | changes[name]
        if entry.curve:
            test_overrides["train.snapshots"] = CURVE_SNAPSHOT_COUNT
        train_overrides = {
            key: value for key, value in test_overrides.items() if key not in INFERENCE_ONLY_KEYS
        }
        recipes = load_recipe(base, train_overrides), load_recipe(base, test_overrides)
        variants.append(Variant(name, after, *recipes, entry.separate))
    return config.title, variants
