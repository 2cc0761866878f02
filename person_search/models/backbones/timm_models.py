"""timm's models as backbones. timm is imported on first use, because it is slow to import."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from person_search.config.schema import BackboneConfig
from person_search.errors import InputError, format_suggestion
from person_search.models.backbones.base import (
    BODY_LEVELS,
    PROBE_SIZE,
    STAGES,
    Backbone,
    BackboneBody,
    FeatureDict,
    Res5Head,
    StateDict,
    split_model,
)

TIMM_PREFIX = "timm/"


def build_timm_backbone(config: BackboneConfig, crop_size: tuple[int, int] | None) -> Backbone:
    """Build `timm/<name>` with random weights. A plain ViT needs a fixed `crop_size`."""
    model = _create_model(config, crop_size)
    if not hasattr(model, "num_prefix_tokens"):
        return StagedBackbone(config, model, crop_size)
    if crop_size is None:
        raise InputError(
            f"backbone.name={config.name!r} has a single stride, and a detector needs feature "
            "stages. Use it in a crop model, or as model.crop_backbone."
        )
    if not hasattr(getattr(model, "patch_embed", None), "grid_size"):
        raise InputError(
            f"backbone.name={config.name!r} is unsuitable: it has neither feature stages nor a "
            "ViT's fixed grid of patches."
        )
    return ViTBackbone(config, model, crop_size)


class TimmBackbone(Backbone):
    """What both kinds of timm backbone share: normalization and pretrained checkpoints."""

    crop_size: tuple[int, int] | None = None

    def _read_normalization(self, model: Any) -> None:
        import timm

        # Weights of one architecture differ in normalization, so prefer the pretrained tag's.
        tag = (self.config.pretrained or "").removeprefix(TIMM_PREFIX)
        is_tagged = tag in timm.list_pretrained(f"{model.pretrained_cfg['architecture']}.*")
        settings = timm.get_pretrained_cfg(tag).to_dict() if is_tagged else model.pretrained_cfg
        self.image_mean, self.image_std = settings["mean"], settings["std"]

    def _filter_checkpoint(self, state: StateDict) -> StateDict:
        """Apply timm's own conversion, which also resamples position embeddings."""
        with torch.random.fork_rng(devices=[]):
            model = _create_model(self.config, self.crop_size)
        convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
        try:
            return dict(convert(state, model)) if convert else state
        except (KeyError, RuntimeError, ValueError, AssertionError, AttributeError) as error:
            raise InputError(
                f"{self.config.pretrained} does not hold {self.config.name} weights ({error!r}). "
                "Set backbone.pretrained to weights for backbone.name, or to null."
            ) from error

    def _freeze_batch_norms(self, part: nn.Module) -> None:
        from timm.layers import freeze_batch_norm_2d

        super()._freeze_batch_norms(part)
        freeze_batch_norm_2d(part)  # timm's batch norms with a built-in activation


class Stage(nn.Sequential):
    """Consecutive timm modules. Unlike many of them, it accepts an empty batch."""

    channels_last_input = channels_last_output = False

    def forward(self, x: Tensor) -> Tensor:
        batch_size = x.shape[0]
        # In training, a dummy sample would bias batch norms. Channels-last models have none.
        if self.channels_last_output or not self.training:
            # 1 for an empty batch, and else 0. Unlike a branch, it stays dynamic in an export.
            dummy_count = 1 // (batch_size + 1)
            x = functional.pad(x, (0, 0, 0, 0, 0, 0, 0, dummy_count))
        x = super().forward(x.permute(0, 2, 3, 1) if self.channels_last_input else x)
        return (x.permute(0, 3, 1, 2) if self.channels_last_output else x)[:batch_size]


class StagedBackbone(TimmBackbone):
    """A timm model whose last four feature stages become `layer1` to `layer4`."""

    def __init__(
        self, config: BackboneConfig, model: Any, crop_size: tuple[int, int] | None
    ) -> None:
        input_size = crop_size or model.pretrained_cfg["input_size"][1:]
        stages, module_names = _group_stages(model, config.name, input_size)
        body, res5 = split_model(nn.ModuleDict(stages), config)
        super().__init__(config, body, res5, crop_size or PROBE_SIZE)
        self.crop_size = crop_size
        self.module_names = module_names
        self._read_normalization(model)
        if (
            config.last_stride == 1
            and self.roi_level == "layer3"
            and self.get_res5_shape((8, 8))[1] <= 4
        ):
            raise InputError(
                f"backbone.last_stride=1 does not apply to {config.name}, whose last stage does "
                "not downsample by a strided layer. Set it to 2."
            )

    def convert_state_dict(self, state: StateDict) -> StateDict:
        return {
            new_name + key.removeprefix(timm_name): tensor
            for key, tensor in self._filter_checkpoint(state).items()
            for timm_name, new_name in self.module_names.items()
            if key.startswith(f"{timm_name}.")
        }


class ViTBody(BackboneBody):
    """A vision transformer. "layer3" is its output, and the other levels are intermediate."""

    out_features: Collection[str] = BODY_LEVELS

    def __init__(self, model: Any, level_blocks: dict[str, int]) -> None:
        super().__init__(OrderedDict(vit=model))
        self.level_blocks = level_blocks

    def forward(self, x: Tensor) -> FeatureDict:
        """Return normalized patch tokens as feature maps (N, C, h, w).

        The class token is added to each position of the output, so that its global average is the
        class token plus the mean patch token.
        """
        vit: Any = self.vit
        if levels := [level for level in self.level_blocks if level in self.out_features]:
            indices = [self.level_blocks[level] for level in levels]
            tokens, feature_maps = vit.forward_intermediates(x, indices=indices, norm=True)
        else:
            tokens, feature_maps = vit.forward_features(x), []
        patches = tokens[:, vit.num_prefix_tokens :]
        if getattr(vit, "cls_token", None) is not None:
            patches = patches + tokens[:, :1]
        output = patches.unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        return dict(zip(levels, feature_maps, strict=True)) | {"layer3": output}


class ViTBackbone(TimmBackbone):
    """A ViT for crops of one size. Each quarter of its blocks counts as a stage; res5 is empty."""

    def __init__(self, config: BackboneConfig, model: Any, crop_size: tuple[int, int]) -> None:
        if config.split != "layer3" or config.dropblock:
            raise InputError(
                f"{config.name} requires backbone.split='layer3' and backbone.dropblock=0, got "
                f"{config.split!r} and {config.dropblock}."
            )
        stage_length = max(1, len(model.blocks) // len(STAGES))
        if config.last_blocks:
            del model.blocks[len(model.blocks) - stage_length + config.last_blocks :]
        if isinstance(model.norm, nn.Identity):  # these models normalize after pooling instead
            model.norm = model.fc_norm
        model.fc_norm = model.attn_pool = None  # unused parameters would stall DDP
        level_blocks = {"layer1": stage_length - 1, "layer2": 2 * stage_length - 1}
        if config.frozen != "none":
            model.requires_grad_(False)
            model.blocks[level_blocks.get(config.frozen, -1) + 1 :].requires_grad_(True)
            model.norm.requires_grad_(True)
        super().__init__(config, ViTBody(model, level_blocks), Res5Head(), crop_size)
        self.crop_size = crop_size
        self.block_count = len(model.blocks)
        self._read_normalization(model)

    @property
    def has_standard_blocks(self) -> bool:
        """Whether the body only reads the output of plain pre-norm attention and GELU blocks."""
        from timm.layers import Attention, LayerNorm, LayerScale, Mlp
        from timm.models.vision_transformer import Block

        norms = nn.LayerNorm, LayerNorm
        vit: Any = self.body.vit
        return set(self.body.out_features) == {"layer3"} and all(
            type(block) is Block
            and (type(block.attn), type(block.mlp)) == (Attention, Mlp)
            and all(
                type(norm) in norms and norm.bias is not None for norm in (block.norm1, block.norm2)
            )
            and type(block.ls1) in (LayerScale, nn.Identity)
            and type(block.mlp.act) is nn.GELU
            and {type(block.attn.q_norm), type(block.attn.norm), type(block.mlp.norm)}
            == {nn.Identity}
            and getattr(block.attn, "gate", None) is None
            for block in vit.blocks
        )

    def get_depth(self, parameter_name: str) -> int:
        """Return the number of blocks after the parameter of this name in `body`."""
        _, module_name, *rest = parameter_name.split(".")
        if module_name == "blocks":
            return self.block_count - 1 - int(rest[0])
        return 0 if module_name == "norm" else self.block_count

    def convert_state_dict(self, state: StateDict) -> StateDict:
        return {
            f"vit.{key.removeprefix('fc_')}": tensor
            for key, tensor in self._filter_checkpoint(state).items()
        }


def _create_model(config: BackboneConfig, crop_size: tuple[int, int] | None) -> Any:
    import timm

    name = config.name.removeprefix(TIMM_PREFIX)
    # timm would treat other strings as hub or file locations, and read them.
    if name not in timm.list_models(name) + timm.list_pretrained(name):
        nearest = get_close_matches(name, timm.list_models(), n=1, cutoff=0)
        raise InputError(
            f"backbone.name={config.name!r} is not a timm model. {format_suggestion(name, nearest)}"
        )
    # Each family's constructor is in the module of its entry point, and has its own options.
    family = vars(sys.modules[timm.models.model_entrypoint(name).__module__]).values()
    accepted = {
        parameter
        for member in family
        if isinstance(member, type) and hasattr(member, "forward_features")
        for parameter in inspect.signature(member).parameters
    }
    options: dict[str, Any] = {}
    if config.drop_path or "drop_path_rate" in accepted:  # Swin's default is not 0
        options["drop_path_rate"] = config.drop_path
    if "strict_img_size" in accepted:
        options["strict_img_size"] = False
    elif crop_size and "img_size" in accepted:
        options["img_size"] = crop_size
    try:
        return timm.create_model(name, num_classes=0, **options)
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise InputError(f"Cannot build {config.name} with {options}: {error}") from error


def _group_stages(
    model: Any, name: str, input_size: tuple[int, int]
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Group the modules of `model` into a stem and four stages.

    Returns:
        The stages by name, and the new path of each grouped module by its path in `model`.
    """
    infos = getattr(model, "feature_info", None) or []
    stage_ends = list({info["reduction"]: info["module"] for info in infos}.values())
    modules = dict(_flatten_modules(model, stage_ends))
    paths = list(modules)
    stage_ends = [path for path in stage_ends if path in modules]
    if len(stage_ends) < len(STAGES):
        raise InputError(
            f"backbone.name={name!r} is unsuitable: it needs {len(STAGES)} consecutive feature "
            f"stages of increasing stride, and has {len(stage_ends)}."
        )
    ends = [paths.index(path) + 1 for path in stage_ends]
    # If the stem is not a feature stage, it ends just before the first one.
    ends = [0, *[ends[0] - 1, *ends][-len(STAGES) - 1 :]]
    is_channels_last = _is_channels_last(model)
    if is_channels_last and paths[ends[-1] :][:1] == ["norm"]:
        ends[-1] += 1  # a pre-norm transformer's final norm

    stages: dict[str, nn.Module] = {}
    module_names = {}
    for stage_name, start, end in zip(("stem", *STAGES), ends, ends[1:], strict=False):
        if end - start == 1 and type(modules[paths[start]]) is nn.Sequential:
            stage = Stage(OrderedDict(modules[paths[start]].named_children()))
            module_names[paths[start]] = stage_name
        else:
            keys = {path: path.replace(".", "_") for path in paths[start:end]}
            stage = Stage(OrderedDict((key, modules[path]) for path, key in keys.items()))
            module_names |= {path: f"{stage_name}.{key}" for path, key in keys.items()}
        stage.channels_last_input = is_channels_last and start > 0
        stage.channels_last_output = is_channels_last
        stages[stage_name] = stage
    _check_stages(
        model, modules[paths[ends[-1] - 1]], nn.Sequential(*stages.values()), name, input_size
    )
    return stages, module_names


def _is_channels_last(model: nn.Module) -> bool:
    return getattr(model, "output_fmt", None) == "NHWC"


def _flatten_modules(
    module: nn.Module, paths: list[str], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the children of `module` in order, expanding those that contain any of `paths`."""
    for name, child in module.named_children():
        if any(path.startswith(f"{prefix}{name}.") for path in paths):
            yield from _flatten_modules(child, paths, f"{prefix}{name}.")
        else:
            yield prefix + name, child


@torch.no_grad()
def _check_stages(
    model: Any, last_module: nn.Module, stages: nn.Module, name: str, input_size: tuple[int, int]
) -> None:
    """Check that running `stages` in order computes what the model's own forward pass does."""
    images = torch.rand(1, 3, *input_size, generator=torch.Generator())
    outputs: list[Tensor] = []
    with last_module.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        try:
            model.eval().forward_features(images)
            actual = stages.eval()(images)
            expected = outputs[0].permute(0, 3, 1, 2) if _is_channels_last(model) else outputs[0]
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
        except (RuntimeError, AssertionError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"backbone.name={name!r} is unsuitable: its stages do not run as a plain sequence "
                f"of modules on an input of size {input_size}."
            ) from error
