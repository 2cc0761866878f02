"""Creating, updating and describing an index."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from person_search.api.loading import load
from person_search.api.model import Model
from person_search.config.options import MIN_SCORE, RATE, check_rate
from person_search.errors import InputError, check_types
from person_search.media.frame_source import as_list, find_sources, is_media
from person_search.media.image import get_image_path
from person_search.media.problems import log_problems
from person_search.retrieval.index import Index, IndexSettings
from person_search.retrieval.indexer import add_files, open_for_writing, remove_files
from person_search.utils import distributed
from person_search.utils.file_io import INDEX_DATABASE_NAME, get_cache_path

type Paths = str | Path | Iterable[str | Path]

# Release 0.1.0 left the last ambiguous query's frame in the cache under this name.
LEGACY_CACHED_FRAME = "people.jpg"


@check_types
def index(
    paths: Paths,
    out: str | Path,
    model: Model | None = None,
    *,
    rate: float | None = None,
    min_score: float | None = None,
) -> dict[str, Any]:
    """Create an index, or add what is new, changed or unfinished to an existing one.

    An index keeps the model, the detector, `min_height`, `rate` and `min_score` that created it.

    Args:
        paths: Images, videos and directories.
        out: The index's directory.
        model: The default is the index's own model, or the default model for a new index.
        rate: Frames to sample per second of video. The default is 2.
        min_score: The detection score threshold. The default is 0.5.

    Returns:
        The index's totals of "sources", "frames" and "people". "skipped" names the files among
        `paths` that were not read in full, and "problems" gives the causes.
    """
    directory, files = Path(out), find_sources(_get_paths(paths))
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"Expected 0 <= `min_score` <= 1, got `min_score={min_score:g}`.")
    if (directory / INDEX_DATABASE_NAME).is_file():
        with Index(directory) as existing:
            model = (model or load(directory)).resolve_for_index(existing, is_writing=True)
    model = model or load()
    if not model.has_detector:
        raise InputError("This model embeds crops and detects nobody. Pass a `detector`.")
    predictor, _ = model.build_predictor(file.content for file in files if is_media(file))
    settings = IndexSettings(
        model.info.fingerprint,
        predictor.weighted,
        check_rate(RATE if rate is None else rate),
        MIN_SCORE if min_score is None else min_score,
        model.detector_fingerprint,
        model.min_height,
    )

    def open_index() -> Index:
        writer = stack.enter_context(
            open_for_writing(directory, settings, model.info.path, model.detector_path)
        )
        model.resolve_for_index(writer, is_writing=True)  # another writer may have just created it
        stored = writer.settings
        if rate not in (None, stored.rate) or min_score not in (None, stored.min_score):
            raise InputError(
                f"{directory} was made with `rate={stored.rate:g}` and "
                f"`min_score={stored.min_score:g}`. Leave them out, or choose another `out`."
            )
        if stored.detector is None:
            writer.set_detector(model.detector_fingerprint, model.min_height)
        return writer

    with distributed.distributed_context(model.info.device), ExitStack() as stack:
        writer = distributed.run_on_main_process(open_index)
        add_files(writer, predictor, files)
        report: dict[str, Any] = {}
        if writer:
            names = {str(file.paths[0]) for file in files}
            problems = [problem for problem in writer.list_problems() if problem.source in names]
            log_problems(problems)
            report |= writer.get_totals()
            report["skipped"] = [problem.source for problem in problems]
            report["problems"] = [problem.to_dict() for problem in problems]
        return distributed.all_gather_object(report)[0]


@check_types
def remove(index: str | Path, paths: Paths) -> list[Path]:
    """Erase files from an index. The footage is not touched, and need not exist.

    Args:
        index: The index's directory.
        paths: Files, or directories. A directory selects everything that was indexed through it,
            including the targets of links.

    Returns:
        The resolved paths of the erased files.
    """
    targets = _get_paths(paths)
    with suppress(OSError):
        get_cache_path(LEGACY_CACHED_FRAME).unlink()
    with open_for_writing(Path(index)) as writer:
        return remove_files(writer, targets)


def describe_index(path: Path) -> dict[str, Any]:
    """Return an index's settings, totals, "files" and "problems", as `inspect` reports them."""
    with Index(path) as index:
        sources = [source for source in index.list_sources() if source.is_media]
        problems = [item.message for item in index.list_problems() if item.kind != "not_media"]
        problems += [
            f"{source.path} is missing, so its frames are not shown. Index it where it is now."
            for source in sources
            if index.has_frames(source) and index.get_staleness(source) == "missing"
        ]
        return {
            "kind": "index",
            **index.settings._asdict(),
            "weighted": bool(index.settings.weighted),
            **index.get_totals(),
            "files": [str(source.path) for source in sources],
            "problems": problems,
        }


def _get_paths(paths: Paths) -> list[Path]:
    entries = [get_image_path(entry) for entry in as_list(paths)]
    if None in entries:
        raise InputError("Expected `paths` to name files, got an image in memory. Save it first.")
    return [entry for entry in entries if entry]
