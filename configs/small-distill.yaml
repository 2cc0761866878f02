# The network of `small` from ImageNet weights, with a focal loss and distillation: set `train.teacher`. Needs a GPU.
# It has not been trained to the end.
base: small
model:
  backbone.frozen: none
  proposals.loss: focal
  head: {rois: 64, person_share: 0.5, soft_labels: true}
data:
  window: [384, 384]
  scale: [0.45, 1.8]
  per_identity: 4
  per_dataset.identities: 16
  crops_per_picture: 9
  crop_augmentation.color_jitter: 0.8
train:
  steps: 4000
  batch: 56
  full_batch: 56
  lr: 0.0015
  backbone_lr_scale: 1
  freeze_norm_at: 0.93
  # Two thirds of the default weights, which favours the detection losses.
  distillation: {cosine_weight: 3.33, kl_weight: 0.667, gram_weight: 66.7}
