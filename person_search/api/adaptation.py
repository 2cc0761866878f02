"""Adapting an index's model to its footage, without labels."""

import time
from pathlib import Path
from typing import Any

from person_search import __version__
from person_search.api.loading import HISTOGRAM
from person_search.api.training import convert_time_limit
from person_search.config.options import ADAPT_MINUTES
from person_search.errors import InputError, check_types
from person_search.models.weights import load_weights, resolve_weights_path, save_weights
from person_search.retrieval.adaptation import fit_adaptation, read_tracks
from person_search.retrieval.index import Index
from person_search.utils.file_io import check_output

ADAPTED_KEY = "adapted_from"  # a provenance key, by which an earlier output is recognised


@check_types
def adapt(
    index: str | Path, out: str | Path, *, max_minutes: float = ADAPT_MINUTES
) -> dict[str, Any]:
    """Adapt an index's model to the tracks in that index, and save it.

    A fifth of the tracks are held out. If they do not improve, `out` gets the starting weights.

    Args:
        index: The directory of an index of video. The footage itself is not read.
        out: The weights file to write. Only an earlier adaptation is replaced.
        max_minutes: The time after which no more tracks are read.

    Returns:
        The number of "tracks" used, the average precision of held-out pairs "before" and "after",
        and whether `out` holds "adapted" weights.
    """
    deadline, out = time.monotonic() + (convert_time_limit(max_minutes) or 0), Path(out)
    with Index(index) as opened:
        if opened.settings.model == HISTOGRAM:
            raise InputError(f"{index} was made with the histogram, which has no weights to adapt.")
        if not resolve_weights_path(index).is_file():
            raise InputError(
                f"{index} holds no weights file to adapt. An ONNX or Python embedder cannot be "
                "adapted."
            )
        weights = load_weights(index)
        check_output(out, f'\\"{ADAPTED_KEY}\\"', [weights.path])  # JSON inside a JSON header
        tracks = read_tracks(opened, deadline)
    whitening, before, after = fit_adaptation(tracks)
    if after > before:
        weights.network.add_adaptation(whitening)
    report = {"tracks": len(tracks), "before": before, "after": after, "adapted": after > before}
    provenance = {"person_search": __version__, ADAPTED_KEY: opened.settings.model}
    save_weights(out, weights.network, weights.provenance | provenance)
    return report
