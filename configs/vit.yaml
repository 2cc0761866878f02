# The network of `vit-cpu`, distilled from a `vit-teacher` run: set `train.teacher`. Needs a GPU.
# It has not been trained to the end.
base: vit-cpu
data: {per_identity: 4, per_dataset.identities: 16, crop_augmentation.color_jitter: 0.8}
train: {steps: 4000, batch: 512, full_batch: 512, lr: 0.0015, backbone_lr_scale: 0.27, layer_decay: 0.88}
