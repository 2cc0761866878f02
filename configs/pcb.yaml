# PCB (Sun et al., ECCV 2018) on Market-1501. Needs a GPU.
model:
  kind: crop
  crops: [384, 128]
  backbone: {name: resnet50, pretrained: timm/resnet50.tv_in1k, split: layer3, last_stride: 1, frozen: none, frozen_norm: none}
  embedder: {kind: pcb, stripes: 6, dim: 256, descriptor: h}
data: {flip: true, collage: null, scale: [1, 1], brightness: [1, 1], holdout: 0}
train:
  steps: 12120 # 60 epochs of 12,936 crops, with a decay after 40
  batch: 64
  full_batch: 64
  optimizer: sgd
  lr: 0.1
  backbone_lr_scale: 0.1
  weight_decay: 0.0005
  warmup: 0
  decay: step
  decay_at: [0.6667]
  clip_norm: null
  seed: 0
