"""Importing the files and modules named by `--plugin`."""

import sys
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from person_search.errors import InputError


def import_plugin(name: str) -> None:
    """Import a Python file, or a module that is installed or in the working directory.

    A file is imported through `sys.path`, which data loader workers inherit. They can therefore
    unpickle the classes that it defines.
    """
    is_file = name.endswith(".py") or "/" in name
    path = Path(name).absolute()
    if is_file and not path.is_file():
        raise InputError(f"The plug-in {name} is not a file.")
    directory, module = (path.parent, path.stem) if is_file else (Path.cwd(), name)
    if not all(part.isidentifier() for part in module.replace("-", "_").split(".")):
        raise InputError(f"The plug-in name '{module}' is not a valid Python module name.")
    sys.path.append(str(directory))  # last, so that it shadows no installed module
    invalidate_caches()
    try:
        if is_file:
            spec = None if "." in module else find_spec(module)
            if not (spec and spec.origin and Path(spec.origin).resolve() == path.resolve()):
                raise InputError(
                    f"Cannot import {name} as the module '{module}'. Give it a name that ends in "
                    ".py, has no other dot and is not that of another module."
                )
        import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import the plug-in {name}: {error}.") from error
