"""The schema of a recipe. Values live in `configs/`, and docs/training.md documents each key.

Weights files and run directories store these settings, so a new key needs a default that keeps the
earlier behaviour.
"""

from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    Tag,
    field_validator,
)

Fraction01 = Annotated[float, Field(ge=0, le=1)]
DropRate = Annotated[float, Field(ge=0, lt=1)]
# Upper bounds, so that a small file cannot describe a network that exhausts the memory.
Dimension = Annotated[int, Field(gt=0, le=8192)]
SmallCount = Annotated[int, Field(gt=0, le=64)]
Size = tuple[Dimension, Dimension]  # height, width
Range = tuple[PositiveFloat, PositiveFloat]  # of a factor that is sampled log-uniformly
Level = Literal["layer1", "layer2", "layer3", "tail"]

RPP_LR_SCALE = 0.1  # RPP's later phases start at the learning rate at which PCB ends
MIN_PERSON_HEIGHT = 16  # in source pixels; it bounds how far a frame is enlarged


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class FrameConfig(Section):
    short_side: Dimension
    long_side: Dimension
    resize: Literal["area", "torchvision"] = "area"
    min_height: Annotated[int, Field(ge=MIN_PERSON_HEIGHT)] | None = None

    def get_scale(self, height: int, width: int) -> float:
        """Return the factor that fits an image within `short_side` and `long_side`."""
        return min(self.short_side / min(height, width), self.long_side / max(height, width))

    def get_input_size(
        self, height: int, width: int, scale: float | None = None
    ) -> tuple[int, int]:
        """Return the size to resize an image to: by `scale`, or else to the configured sides."""
        scale = self.get_scale(height, width) if scale is None else scale
        to_integer = round if self.resize == "area" else int
        return max(1, to_integer(height * scale)), max(1, to_integer(width * scale))


class BackboneConfig(Section):
    name: str
    pretrained: str | None
    split: Annotated[str, Field(pattern=r"^layer[23](\.\d+)?$")] = "layer3"
    last_stride: Annotated[int, Field(ge=1, le=2)] = 2
    frozen: Literal["none", "conv1", "layer1", "layer2"] = "none"
    frozen_norm: Literal["none", "stem", "all"] = "none"
    last_blocks: PositiveInt | None = None
    dropblock: DropRate = 0
    drop_path: DropRate = 0


class ProposalConfig(Section):
    channels: Dimension
    anchor_sizes: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    anchor_ratios: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
    person_iou: Annotated[float, Field(ge=0.3, le=1)]
    nms: Fraction01
    train_before_nms: PositiveInt
    train_count: PositiveInt
    test_before_nms: PositiveInt
    test_count: PositiveInt
    loss: Literal["sampled", "focal"] = "sampled"


class HeadConfig(Section):
    pooling: Literal["max", "align"]
    roi_size: tuple[SmallCount, SmallCount]
    rois: PositiveInt
    person_share: Fraction01
    identity_iou: Annotated[float, Field(ge=0.5, lt=1)]
    nms: Fraction01
    spatial: bool
    box_beta: PositiveFloat
    second_look: bool
    aligned: bool = True
    reduce: Literal["mean", "max"] = "mean"
    box_norm: bool = False
    soft_labels: bool = False


class FirstHeadConfig(Section):
    nms: Fraction01
    box_weight: PositiveFloat


class OIMConfig(Section):
    temperature: PositiveFloat = 0.1
    momentum: Fraction01 = 0.5
    queue: Annotated[int, Field(ge=0, le=2**20)] = 5000
    subsample: PositiveInt | None = None


class SoftmaxConfig(Section):
    smoothing: Fraction01 = 0
    sampled: Annotated[int, Field(ge=3)] | None = None
    background: bool = False


class Phase(NamedTuple):
    """A part of training that has the learning rate schedule to itself."""

    name: str
    fraction: float  # of the steps
    lr_scale: float


class EmbedderConfig(Section):
    """The settings that every embedder has: its kind and its identity losses.

    A subclass gives its own settings defaults, so that changing `kind` in a recipe is enough.
    """

    kind: str
    oim: OIMConfig | None = None  # replaces the softmax
    softmax: SoftmaxConfig = SoftmaxConfig()
    triplet: PositiveFloat | Literal["soft", "smooth"] | None = None
    triplet_weight: PositiveFloat = 1

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The training phases. `Embedder.set_phase` is called at the start of each."""
        return (Phase("", 1, 1),)

    @field_validator("kind")
    @classmethod
    def _check_registered(cls, kind: str) -> str:
        if kind not in EMBEDDER_CONFIGS:
            raise ValueError(
                f"Embedder {kind!r} is not registered. Choose from: {', '.join(EMBEDDER_CONFIGS)}. "
                "For a plug-in, import the file that registers it, or pass it as `plugin`"
            )
        return kind


class ProjectionConfig(EmbedderConfig):
    dim: Dimension = 256
    batch_norm: bool = False


class PyramidConfig(EmbedderConfig):
    dim: Dimension = 256
    levels: Annotated[tuple[Level, ...], Field(min_length=1)] = get_args(Level)
    stripes: SmallCount = 3


class NormAwareConfig(EmbedderConfig):
    dim: Annotated[int, Field(gt=0, le=8192, multiple_of=2)] = 256
    initial_slope: PositiveFloat = 1


class PCBConfig(EmbedderConfig):
    dim: Dimension = 256
    stripes: SmallCount = 6
    descriptor: Literal["g", "h"] = "h"


class RPPConfig(PCBConfig):
    stages: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (60, 5, 10)

    @property
    def phases(self) -> tuple[Phase, ...]:
        stripes, classifier, refined = (length / sum(self.stages) for length in self.stages)
        return (
            Phase("stripes", stripes, 1),
            Phase("part classifier", classifier, RPP_LR_SCALE),
            Phase("refined parts", refined, RPP_LR_SCALE),
        )


class MSPNConfig(EmbedderConfig):
    dim: Dimension = 256
    vertical: bool = True


class BNNeckConfig(EmbedderConfig):
    neck: bool = True
    centre: NonNegativeFloat = 0
    feature: Literal["f_i", "f_t"] = "f_i"


# `register_embedder` adds to it.
EMBEDDER_CONFIGS: dict[str, type[EmbedderConfig]] = {
    "projection": ProjectionConfig,
    "pyramid": PyramidConfig,
    "norm_aware": NormAwareConfig,
    "pcb": PCBConfig,
    "rpp": RPPConfig,
    "mspn": MSPNConfig,
    "bnneck": BNNeckConfig,
}


def _validate_embedder(settings: Any) -> Any:
    """Validate `settings` with the class that is registered for their kind."""
    if not isinstance(settings, dict):
        return settings
    kind = EmbedderConfig.model_validate({"kind": settings.get("kind")}).kind
    return EMBEDDER_CONFIGS[kind].model_validate(settings)


AnyEmbedderConfig = Annotated[SerializeAsAny[EmbedderConfig], BeforeValidator(_validate_embedder)]


class PostprocessingConfig(Section):
    """What any model may do to its embeddings at test time."""

    mirror: bool = False
    whitening: bool = False
    damping: PositiveFloat = 8
    adaptations: Annotated[int, Field(ge=0, le=64)] = 0


class CropModelConfig(PostprocessingConfig):
    kind: Literal["crop"]
    crops: Size
    backbone: BackboneConfig
    embedder: AnyEmbedderConfig
    distance: Literal["cosine", "euclidean"] = "cosine"


class JointConfig(PostprocessingConfig):
    kind: Literal["joint"] = "joint"
    frames: FrameConfig
    backbone: BackboneConfig
    proposals: ProposalConfig
    head: HeadConfig
    embedder: AnyEmbedderConfig
    first_head: FirstHeadConfig | None = None
    crops: Size = (96, 48)
    embed_crops: bool = False
    crop_tail: bool = False
    crop_backbone: BackboneConfig | None = None
    person_height: Dimension | None = None
    confidence_weighting: bool = False

    @property
    def rescale_height_threshold(self) -> float:
        """People taller than this are rescaled to `person_height` before they are embedded."""
        return 1.5 * (self.person_height or float("inf"))


def _get_model_kind(model: Any) -> Any:
    return model.get("kind", "joint") if isinstance(model, dict) else getattr(model, "kind", None)


ModelConfig = Annotated[
    Annotated[JointConfig, Tag("joint")] | Annotated[CropModelConfig, Tag("crop")],
    Discriminator(_get_model_kind),
]


class PhotometricConfig(Section):
    """Batched augmentation on the training device."""

    color_jitter: NonNegativeFloat = 0
    degradation: Fraction01 = 0
    grayscale: Fraction01 = 0


class CropAugmentationConfig(PhotometricConfig):
    box_jitter: bool = False
    occlusion: Fraction01 = 0
    erasing: Fraction01 = 0


class PerDatasetConfig(Section):
    """Identity sampling and identity losses within one data set at a time."""

    identities: PositiveInt = 16
    exponent: Fraction01 = 0.75


class DataConfig(Section):
    flip: bool
    collage: Size | None
    collages: PositiveInt | None = None
    window: Size | None = None
    scale: Range
    stretch: Range | None = None
    brightness: Range
    holdout: Annotated[float, Field(ge=0, lt=1)]
    per_identity: PositiveInt | None = None
    per_dataset: PerDatasetConfig | None = None
    shift: NonNegativeInt = 0
    trim: Annotated[float, Field(ge=0, le=0.25)] = 0
    erase: Fraction01 = 0
    neighbours: Fraction01 = 0
    blank: Fraction01 = 0
    crops_per_picture: PositiveInt = 16
    crop_augmentation: CropAugmentationConfig = CropAugmentationConfig()
    frame_augmentation: PhotometricConfig = PhotometricConfig()


class DistillationConfig(Section):
    """Applies only if `train.teacher` is set."""

    cosine_weight: NonNegativeFloat = 5
    kl_weight: NonNegativeFloat = 1
    gram_weight: NonNegativeFloat = 100
    scale: PositiveFloat = 12
    identity_losses: bool = False
    unlabelled: Fraction01 = 0.25
    mixing: Fraction01 = 0.375


class TrainConfig(Section):
    steps: PositiveInt
    epochs: PositiveFloat | None = None
    batch: PositiveInt
    optimizer: Literal["sgd", "adam", "adamw"]
    lr: PositiveFloat
    backbone_lr_scale: PositiveFloat
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    weight_decay: NonNegativeFloat
    weight_decay_filter: bool = False
    warmup: Fraction01
    decay: Literal["step", "cosine"]
    decay_at: tuple[Fraction01, ...]
    clip_norm: PositiveFloat | None
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    full_batch: PositiveInt | None = None
    accumulate: bool = True
    recompute: bool = False
    crop_stage: Annotated[float, Field(ge=0, lt=1)] = 0
    freeze_norm_at: Fraction01 = 1
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0
    snapshots: PositiveInt = 1
    validation_count: NonNegativeInt = 0
    start_from: str | None = None
    embedder_from: str | None = None
    teacher: str | None = None
    distillation: DistillationConfig = DistillationConfig()


class Recipe(Section):
    model: ModelConfig
    data: DataConfig
    train: TrainConfig

    @property
    def embeds_crops(self) -> bool:
        """Whether the embedder takes crops, as opposed to RoIs of a frame."""
        return self.model.kind == "crop" or self.model.embed_crops
