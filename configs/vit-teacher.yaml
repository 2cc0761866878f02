# DINOv2 ViT-B/14, fine-tuned on several data sets at once: a teacher for `vit` and `small-distill`. Needs a GPU.
# It has not been trained to the end.
base: bnneck
model:
  crops: [224, 98]
  backbone: {name: timm/vit_base_patch14_dinov2.lvd142m, pretrained: timm/vit_base_patch14_dinov2.lvd142m, last_stride: 2, drop_path: 0.1}
  embedder: {oim: {temperature: 0.05, momentum: 0.7, queue: 0}, triplet: smooth, triplet_weight: 0.5, centre: 0}
data:
  per_dataset: {identities: 16, exponent: 0.75}
  shift: 0
  erase: 0
  crop_augmentation: {box_jitter: true, occlusion: 0.3, erasing: 0.25, color_jitter: 0.8, degradation: 0.25}
train:
  steps: 1000
  batch: 256
  full_batch: 256
  optimizer: adamw
  lr: 0.00015
  layer_decay: 0.85
  weight_decay: 0.05
  weight_decay_filter: true
  warmup: 0.08
  decay: cosine
  clip_norm: 5
