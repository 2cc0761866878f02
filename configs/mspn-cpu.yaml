# `mspn` on ResNet-18 and small crops, for half an hour on a CPU.
base: mspn
model:
  crops: [128, 32]
  backbone: {name: resnet18, pretrained: timm/resnet18.tv_in1k, frozen: layer1, last_blocks: 1, dropblock: 0.03}
  embedder: {softmax: {smoothing: 0.1}}
  mirror: true
  whitening: true
data: {shift: 3}
train: {batch: 64, full_batch: 64, optimizer: adamw, lr: 0.006, backbone_lr_scale: 0.1, weight_decay: 0.05, warmup: 0.05, decay: cosine}
