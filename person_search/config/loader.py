"""Loading a recipe: a YAML file, the bases that it inherits from, and overrides."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from person_search.config.schema import (
    EMBEDDER_CONFIGS,
    CropModelConfig,
    EmbedderConfig,
    JointConfig,
    ModelConfig,
    Recipe,
)
from person_search.errors import InputError, check_file_size, format_suggestion

type RawConfig = dict[str, Any]

MAX_YAML_BYTES = 2**16
MAX_YAML_NODES = 10_000
MAX_DEPTH = 32  # of YAML nesting, and of inheritance


class _ModelSection(BaseModel):
    model: ModelConfig


def list_builtin_recipes() -> dict[str, Path]:
    """Return the path of each recipe that ships with the package, by name."""
    paths = (Path(str(entry)) for entry in files("person_search.configs").iterdir())
    return {path.stem: path for path in sorted(paths) if path.suffix == ".yaml"}


def load_recipe(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load and validate a recipe.

    Args:
        source: A recipe's name or YAML path.
        overrides: Values by dotted key, which are applied last.
    """
    config = _read_with_bases(_resolve_recipe_path(str(source), Path()), ())
    for key, value in (overrides or {}).items():
        config = _merge_configs(config, {key: value})
    try:
        return Recipe.model_validate(config)
    except ValidationError as error:
        raise InputError(f"Recipe '{source}': {_format_validation_error(error)}") from error


def override_model_config(model_config: ModelConfig, overrides: Mapping[str, Any]) -> ModelConfig:
    """Return `model_config` with `overrides`, whose dotted keys must start with "model"."""
    config = {"model": model_config.model_dump()}
    for key, value in overrides.items():
        config = _merge_configs(config, {key: value})
    if other_sections := sorted(config.keys() - {"model"}):
        raise InputError(f"A trained model has only model.* settings, got '{other_sections[0]}'.")
    try:
        return _ModelSection.model_validate(config).model
    except ValidationError as error:
        raise InputError(f"In `overrides`, {_format_validation_error(error)}") from error


def parse_overrides(assignments: Iterable[str]) -> RawConfig:
    """Parse `KEY=VALUE` strings, whose values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"Expected KEY=VALUE, as in train.lr=0.01, got '{assignment}'.")
        overrides[key.strip()] = _parse_yaml(value, f"The value of {key}")
    return overrides


def flatten_config(config: RawConfig, prefix: str = "") -> RawConfig:
    """Return the leaves of a nested `config` by dotted key."""
    flat: RawConfig = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= flatten_config(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def read_yaml(path: Path) -> Any:
    check_file_size(path, MAX_YAML_BYTES)
    return _parse_yaml(path.read_bytes(), str(path))


def _resolve_recipe_path(source: str, directory: Path) -> Path:
    recipes = list_builtin_recipes()
    path = recipes.get(source, directory / source)
    if not path.is_file():
        raise InputError(
            f"'{source}' is not a recipe or a YAML file. {format_suggestion(source, recipes)}"
        )
    return path


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        _check_yaml_nodes(yaml.compose(text, yaml.SafeLoader))
        return yaml.safe_load(text)
    except RecursionError as error:
        raise InputError(f"{origin} nests more than {MAX_DEPTH} levels deep.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from error


def _check_yaml_nodes(root: yaml.Node | None) -> None:
    """Check size and depth before aliases expand, and keys before a duplicate hides a value."""
    stack = [(root, 0)]
    for _ in range(MAX_YAML_NODES):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            stack += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            stack += [(child, depth + 1) for pair in node.value for child in pair]
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            if duplicates := [key for key, count in keys.items() if count > 1]:
                raise ValueError(f"'{duplicates[0]}' is set twice. Merge the two entries.")
    raise ValueError(f"it exceeds the limit of {MAX_YAML_NODES:,} values.")


def _read_with_bases(path: Path, descendants: tuple[Path, ...]) -> RawConfig:
    if path.resolve() in descendants:
        raise InputError(f"{path} is its own base. Remove the cycle in the 'base' keys.")
    if len(descendants) > MAX_DEPTH:
        raise InputError(f"{descendants[0]} inherits from more than {MAX_DEPTH} bases.")
    config = read_yaml(path)
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no settings. Expected a mapping, such as 'base: fast'.")
    if "base" not in config:
        return config
    base_path = _resolve_recipe_path(str(config.pop("base")), path.parent)
    return _merge_configs(_read_with_bases(base_path, (*descendants, path.resolve())), config)


def _merge_configs(base: RawConfig, overrides: RawConfig) -> RawConfig:
    merged = dict(base)
    if overrides.get("kind", base.get("kind")) != base.get("kind"):
        merged = _keep_fields_of_kind(base, overrides["kind"])
    for dotted_key, override in overrides.items():
        key, separator, subkey = str(dotted_key).partition(".")
        value = {subkey: override} if separator else override
        are_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_configs(merged[key], value) if are_sections else value
    return merged


def _keep_fields_of_kind(section: RawConfig, kind: object) -> RawConfig:
    """A section that changes its kind keeps only the keys that the new kind has."""
    schemas: dict[str, type[BaseModel]] = {"joint": JointConfig, "crop": CropModelConfig}
    schemas |= EMBEDDER_CONFIGS
    fields = schemas[kind].model_fields if isinstance(kind, str) and kind in schemas else section
    return {key: value for key, value in section.items() if key in fields}


def _iter_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield every dotted key of `schema` and of the sections in it."""
    for name, field in schema.model_fields.items():
        yield prefix + name
        for section in _iter_sections(field.annotation):
            yield from _iter_keys(section, f"{prefix}{name}.")


def _iter_sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if annotation is EmbedderConfig:
        yield from EMBEDDER_CONFIGS.values()
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_sections(argument)


def _format_validation_error(error: ValidationError) -> str:
    """Describe one problem. An unknown key has priority, because it may explain a missing one."""
    problem = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    known_keys = set(_iter_keys(Recipe))
    # Pydantic's location also includes union tags and list indices.
    *parents, leaf = problem["loc"]
    prefix = ""
    for part in parents:
        if f"{prefix}{part}" in known_keys:
            prefix += f"{part}."
    is_key_error = problem["type"] in ("extra_forbidden", "missing") and isinstance(leaf, str)
    key = f"{prefix}{leaf}"
    if not is_key_error and key not in known_keys:
        key = prefix.removesuffix(".")
    if problem["type"] == "extra_forbidden":
        key = next(iter(flatten_config({key: problem["input"]})), key)
        if key in known_keys:
            return f"'{key}' does not apply to this kind of section. Remove it or change the kind."
        same_name_keys = [name for name in known_keys if name.split(".")[-1] == key.split(".")[-1]]
        return f"unknown key '{key}'. {format_suggestion(key, same_name_keys or known_keys)}"
    if is_key_error:
        return f"'{key}' is missing. Set it, or inherit it with a line such as 'base: fast'."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"'{key}' cannot be {problem['input']!r}. {reason}."
