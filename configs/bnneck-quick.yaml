# `bnneck` on ResNet-18 and small crops, for minutes on a CPU. The crop ablations start from it.
base: bnneck
model:
  crops: [128, 48]
  backbone: {name: resnet18, pretrained: timm/resnet18.tv_in1k, frozen: layer1, last_stride: 2}
  embedder: {triplet: null, centre: 0}
# Shuffled batches converge in far fewer steps than the P x K batches that a triplet loss needs.
data: {per_identity: null, shift: 4, erase: 0.25}
train: {batch: 64, full_batch: 64, optimizer: adamw, lr: 0.006, backbone_lr_scale: 0.12, weight_decay: 0.05, warmup: 0.05, decay: cosine}
