# The embedder of the shipped `default` model: DINOv2 ViT-S/14 with the losses of `vit-teacher`, in two hours on a CPU.
base: vit-teacher
model:
  crops: [168, 70]
  backbone: {name: timm/vit_small_patch14_dinov2.lvd142m, pretrained: timm/vit_small_patch14_dinov2.lvd142m, drop_path: 0}
  embedder: {oim: {temperature: 0.0625, momentum: 0.55}, triplet_weight: 1}
data: {per_identity: 2, per_dataset.identities: 32, crop_augmentation.color_jitter: 0.6}
train: {steps: 2000, batch: 64, full_batch: 64, layer_decay: 0.9, warmup: 0.03}
