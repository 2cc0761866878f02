"""Entry point of the `person-search` program."""

import ast
import gc
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from typing import Annotated

from cyclopts import App, CycloptsError, CycloptsPanel, Parameter

from person_search import __version__
from person_search.cli.plugins import import_plugin
from person_search.cli.search import adapt, demo, detect, index, remove, search, serve
from person_search.cli.tools import convert, export, export_tracks, inspect
from person_search.cli.train import calibrate, evaluate, score, study, train
from person_search.config.options import get_env_rank
from person_search.errors import InputError, ProcessError, TrainingError, is_out_of_memory
from person_search.utils.logging import logger


def _format_parse_error(error: CycloptsError) -> object:
    # An option class that rejects its values is reported by `main`, like any other `InputError`.
    if isinstance(error.__cause__, InputError):
        raise error.__cause__
    return CycloptsPanel(error)


app = App(
    name="person-search",
    help="Given one box around a person, find that person in whole frames and video.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    error_formatter=_format_parse_error,
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
app.meta.suppress_keyboard_interrupt = False
COMMANDS: list[Callable[..., None]] = [
    demo,
    search,
    detect,
    index,
    serve,
    remove,
    adapt,
    train,
    evaluate,
    calibrate,
    score,
    study,
    convert,
    export,
    export_tracks,
    inspect,
]
DISTRIBUTED_COMMANDS = train, evaluate, index  # every rank runs these; rank 0 runs the others
for sort_key, command in enumerate(COMMANDS):
    app.command(command, sort_key=sort_key)

# Python parameters whose command-line counterpart has another name.
FLAG_ALIASES = {"plugin": "--plugin", "detectors": "--detector", "overrides": "--set"}
PARAMETER_PATTERN = re.compile(r"`(?P<name>[a-z_]+)(=(?P<value>[^`]+))?`")


@app.meta.default
def run_command(
    *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
    plugin: Annotated[
        list[str] | None,
        Parameter(
            group="Plug-ins",
            json_list=False,
            negative=(),
            help="A Python file or module that registers backbones, embedders or datasets. "
            "May be repeated.",
        ),
    ] = None,
) -> None:
    for name in plugin or ():
        import_plugin(name)
    if not get_env_rank():
        app(tokens)
    elif app.parse_args(tokens)[0] in DISTRIBUTED_COMMANDS:
        with redirect_stdout(io.StringIO()):  # only rank 0 prints the result
            app(tokens)


def format_for_cli(message: str) -> str:
    """Rewrite the backticked Python parameters in `message` as command-line flags."""
    return PARAMETER_PATTERN.sub(_format_flag, message)


def _format_flag(match: re.Match[str]) -> str:
    flag = _get_flags().get(match["name"])
    if flag is None or match["value"] is None:
        return flag or match[0]
    try:
        value = ast.literal_eval(match["value"])
    except ValueError, SyntaxError:
        value = match["value"]
    match value:
        case bool():
            return flag if value else flag.replace("--", "--no-")
        case dict():
            return " ".join(f"{flag} {key}={item}" for key, item in value.items())
        case tuple() | list():
            return f"{flag} {','.join(map(str, value))}"
    return f"{flag} {value}"


@cache
def _get_flags() -> dict[str, str]:
    """Map the name of each command's keyword parameters to its flag."""
    return FLAG_ALIASES | {
        argument.field_info.name: argument.name
        for command in COMMANDS
        for argument in app[command.__name__.replace("_", "-")].assemble_argument_collection()
        if argument.name.startswith("--")
    }


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return format_for_cli(super().format(record))


def main(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit status."""
    # Importing torchvision would create this directory. Nothing is compiled, so any path works.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", sys.prefix)
    # Garbage collection over torch's many long-lived objects would add a second to each command.
    gc.set_threshold(100_000)
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if get_env_rank() else logging.INFO)
    try:
        app.meta(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has exited
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (InputError, TrainingError, ProcessError, OSError) as error:
        print(f"Error: {format_for_cli(str(error))}", file=sys.stderr)
        return 1
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        print("Error: Ran out of memory. Free some, or use a smaller model.", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
    return 0
