from pathlib import Path

from cyclopts import App

from default_model.evaluate import known_place, new_place
from default_model.mixed_data import lay_out_mixed
from default_model.prepare_data import lay_out
from default_model.validation import detection, reid
from person_search.config.loader import load_recipe
from person_search.engine.fine_tuning import initialize_weights
from person_search.models.factory import build_network
from person_search.models.weights import (
    INT8_VALIDATED,
    SHIPPED_MODELS,
    load_weights,
    save_weights,
)


def pack(
    run: Path,
    /,
    *,
    embedder: Path | None = None,
    out: Path | None = None,
    threshold: float | None = None,
    bears_int8: bool = False,
) -> None:
    """Write a run's weights into the package as `small`, or with an embedder as `default`.

    Args:
        run: A run of a joint recipe. It is stored in float16.
        embedder: A run of a ViT recipe, to pair with that run's detector. It is stored in int8.
        out: The weights file to write instead.
        threshold: A match threshold, as chosen with the reid command, to replace the run's.
        bears_int8: Make int8 their default on a CPU. First measure with known-place that it costs
            at most 0.5 points of mAP or recall.
    """
    weights = load_weights(run)
    network, provenance = weights.network, weights.provenance
    if embedder:
        network = build_network(load_recipe("default").model)
        initialize_weights(network, str(run), str(embedder))
        provenance = provenance | {"embedder": load_weights(embedder).provenance}
    network.threshold = threshold or network.threshold
    provenance = provenance | ({INT8_VALIDATED: True} if bears_int8 else {})
    path = out or SHIPPED_MODELS["default" if embedder else "small"]
    save_weights(path, network, provenance, half=True, int8=embedder is not None)


app = App(name="scripts/default-model")
for command in (lay_out, lay_out_mixed, pack, known_place, new_place, reid, detection):
    app.command(command)
app()
