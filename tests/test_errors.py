import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest

import person_search
from person_search import InputError
from person_search.cli.main import format_for_cli
from person_search.errors import check_types


@check_types
def accept(paths: str | Sequence[Path] = "", box: Sequence[float] | None = None, top: int = 1):
    return paths


@pytest.mark.parametrize(
    "arguments",
    [{"paths": Path("a")}, {"box": np.zeros(4)}, {"box": (np.float32(1), 2)}, {"top": np.int64(3)}],
)
def test_check_types_accepts_equivalent_types(arguments):
    assert accept(**arguments) == arguments.get("paths", "")


def test_check_types_does_not_consume_iterators():
    assert list(accept(iter([Path("a")]))) == [Path("a")]


@pytest.mark.parametrize(
    ("name", "value"), [("paths", 3), ("paths", [None]), ("box", "1,2"), ("top", 1.5), ("top", "3")]
)
def test_check_types_names_parameter_and_value(name, value):
    with pytest.raises(InputError, match=f"`{name}` to be .* {re.escape(repr(value))}"):
        accept(**{name: value})


@pytest.mark.parametrize(
    "call",
    [
        lambda: person_search.score(None, "data"),
        lambda: person_search.score("results.npz", "data", {"min_score": 0.3}),
        lambda: person_search.inspect(3),
        lambda: person_search.export("default", None),
        lambda: person_search.demo(model="default"),
        lambda: person_search.study("recall", "data", "out", 3),
        lambda: person_search.ablation("bnneck", "data", "out", seeds="3"),
        lambda: person_search.generate_scenes("out", frames=6.5),
        lambda: person_search.Protocol(min_score="0.5"),
    ],
)
def test_public_api_raises_input_error_on_wrong_type(call):
    with pytest.raises(InputError, match="Expected `"):
        call()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`min_score=0.3` or `out`", "--min-score 0.3 or --out"),
        ("`crops=True`, `weighting=False`", "--crops, --no-weighting"),
        ("`start_from=runs/a b`", "--from runs/a b"),
        ("`device='cpu'` `box=(1, 2, 3, 4)`", "--device cpu --box 1,2,3,4"),
        ("`overrides={'train.batch': 1}`", "--set train.batch=1"),
        ("run `train` on `index`", "run `train` on `index`"),
    ],
)
def test_format_for_cli_maps_parameters_to_flags(message, expected):
    assert format_for_cli(message) == expected
