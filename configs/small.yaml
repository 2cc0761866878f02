# The shipped `small` model, trained `--from` a run of `small-start` on the data of docs/model-card.md.
# It also fine-tunes that model, `--from small`.
base: small-start
model:
  embedder: {oim: {temperature: 0.0625, momentum: 0.55, queue: 0}, triplet: smooth}
data:
  window: [320, 320]
  scale: [0.5, 1.5]
  stretch: [0.86, 1.16]
  brightness: [1, 1]
  per_identity: 2
  per_dataset: {identities: 18, exponent: 0.75}
  crops_per_picture: 12
  shift: 0
  trim: 0
  erase: 0
  neighbours: 0
  crop_augmentation: {box_jitter: true, occlusion: 0.3, erasing: 0.25, color_jitter: 0.6, degradation: 0.25}
  frame_augmentation: {color_jitter: 1, degradation: 0.15, grayscale: 0.1}
train: {steps: 8000, batch: 3, full_batch: 3, lr: 0.001, backbone_lr_scale: 0.25, weight_decay_filter: true}
