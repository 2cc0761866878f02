# The shipped `default` model: the detector of `small` with the embedder of `vit-cpu`.
# These settings fine-tune it `--from default` on a CPU.
base: small
model:
  backbone.frozen_norm: all # no crops pass through it, and a few frames give poor batch statistics
  crop_tail: false
  crop_backbone: {name: timm/vit_small_patch14_dinov2.lvd142m, pretrained: timm/vit_small_patch14_dinov2.lvd142m}
  crops: [168, 70]
  embedder: {kind: bnneck}
  whitening: false
data: {per_dataset.identities: 8, crops_per_picture: 16}
train: {steps: 1000, batch: 1, full_batch: 1, lr: 0.0003, backbone_lr_scale: 0.05, layer_decay: 0.9}
