# `pcb` on ResNet-18 and small crops, for half an hour on a CPU.
base: pcb
model:
  crops: [96, 48]
  backbone: {name: resnet18, pretrained: timm/resnet18.tv_in1k, frozen: conv1}
train: {batch: 32, full_batch: 32, optimizer: adamw, lr: 0.001, backbone_lr_scale: 0.5, weight_decay: 0.05, warmup: 0.05, decay: cosine}
