"""Reading pretrained weights from the Hugging Face Hub or from a file."""

import re
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from person_search.errors import InputError
from person_search.models.torch_files import load_torch_file

HUB_WEIGHTS = "model.safetensors"
WEIGHTS_SUFFIXES = ".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar"
HUB_NAME_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_hub_name(source: str) -> bool:
    """Return whether a `backbone.pretrained` value names a hub repository rather than a file."""
    is_file = source.endswith(WEIGHTS_SUFFIXES) or Path(source).is_file()
    return not is_file and HUB_NAME_PATTERN.fullmatch(source) is not None


def read_pretrained(source: str) -> dict[str, Tensor]:
    """Return the tensors of a hub repository or file, without any `module.` prefix."""
    if is_hub_name(source):
        remedy = "Check the name and the connection, or set backbone.pretrained to a local file."
        path = download_from_hub(source, [HUB_WEIGHTS], remedy) / HUB_WEIGHTS
    else:
        path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"{path} does not exist. Correct backbone.pretrained.")
    return read_state_dict(path, "backbone")


def read_state_dict(path: Path, description: str) -> dict[str, Tensor]:
    """Return the tensors in a checkpoint of the network called `description`, running no code."""
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else load_torch_file(path)
        state = state.get("state_dict", state.get("model", state))
        return {
            key.removeprefix("module."): tensor
            for key, tensor in state.items()
            if isinstance(tensor, Tensor)
        }
    except Exception as error:  # an unpickler can raise any exception on a corrupt file
        raise InputError(
            f"{path} does not hold {description} weights. Expected a torchvision or timm state "
            "dict, and no other pickled objects."
        ) from error


def download_from_hub(repository: str, filenames: list[str], remedy: str) -> Path:
    """Download files of a hub repository, unless they are cached, and return their directory.

    Raises:
        InputError: The download failed. The message ends with `remedy`.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    try:
        for filename in filenames:
            path = try_to_load_from_cache(repository, filename)
            if not isinstance(path, str):
                path = hf_hub_download(repository, filename)
    except Exception as error:  # each of the hub's transports has exception types of its own
        raise InputError(
            f"Cannot download '{repository}' from huggingface.co ({type(error).__name__}). {remedy}"
        ) from error
    return Path(str(path)).parent
