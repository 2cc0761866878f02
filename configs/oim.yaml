# Joint detection and identification with the OIM loss (Xiao et al., CVPR 2017). Needs a GPU.
model:
  frames: {short_side: 600, long_side: 1000, resize: area}
  backbone:
    name: resnet50
    pretrained: timm/resnet50.tv_in1k
    split: layer3.2 # conv4_3
    last_stride: 2
    frozen: conv1
    frozen_norm: all
  proposals:
    channels: 512
    anchor_sizes: [128, 256, 512]
    anchor_ratios: [0.5, 1, 2]
    person_iou: 0.7
    nms: 0.7
    train_before_nms: 12000
    train_count: 2000
    test_before_nms: 6000
    test_count: 128
  first_head: null
  head:
    pooling: max
    aligned: true
    roi_size: [14, 14]
    rois: 128
    person_share: 0.25
    identity_iou: 0.5
    nms: 0.4
    reduce: mean
    spatial: false
    box_norm: false
    box_beta: 1
    second_look: false
  embedder:
    kind: projection
    dim: 256
    batch_norm: false
    oim: {temperature: 0.1, momentum: 0.5, queue: 5000, subsample: null}
  person_height: null
  whitening: false
  confidence_weighting: false
data:
  flip: true
  collage: null
  scale: [1, 1]
  brightness: [1, 1]
  holdout: 0
train:
  steps: 50000
  batch: 2
  full_batch: 2
  accumulate: true
  recompute: false
  optimizer: sgd
  lr: 0.001
  backbone_lr_scale: 1
  weight_decay: 0.0005
  warmup: 0
  decay: step
  decay_at: [0.8]
  clip_norm: null
  seed: 0
  start_from: null
