"""The choice of network class for a recipe."""

from person_search.config.schema import ModelConfig
from person_search.models.base import BaseNetwork
from person_search.models.person_search_rcnn import OneStepRCNN, TwoStepRCNN
from person_search.models.reid_model import ReIDModel


def build_network(config: ModelConfig) -> BaseNetwork:
    """Build the network that `config` describes, with random weights and no criterion."""
    if config.kind == "crop":
        return ReIDModel(config)
    return TwoStepRCNN(config) if config.embed_crops else OneStepRCNN(config)
