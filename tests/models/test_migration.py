"""Version-1 tensor names and parameter order, as release 0.1.0 gave them for five identities."""

import json
import lzma
from pathlib import Path

import pytest
import torch
from pydantic import TypeAdapter

from person_search.config.schema import ModelConfig
from person_search.models import migration
from person_search.models.factory import build_network

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1-tensors.json.xz"
V1_NETWORKS = json.loads(lzma.decompress(FIXTURE.read_bytes()))


@pytest.mark.parametrize("v1", V1_NETWORKS.values(), ids=V1_NETWORKS)
def test_migration_maps_every_tensor_and_optimizer_slot(v1):
    settings = migration.migrate_model_settings(v1["model"])
    with torch.device("meta"):
        network = build_network(TypeAdapter(ModelConfig).validate_python(settings))
        network.init_criterion(5)

    shapes = {key: list(tensor.shape) for key, tensor in network.state_dict().items()}
    groups = [dict.fromkeys(names) for names in v1["parameter_groups"]]

    assert migration.migrate_state_dict(v1["shapes"]) == shapes
    expected_order = [list(migration.migrate_state_dict(group)) for group in groups]
    assert migration.get_v1_parameter_names(network) == expected_order
