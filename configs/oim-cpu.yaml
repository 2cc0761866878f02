# The network of `oim`, with frames, RoIs, batches and schedule reduced for an hour on a CPU.
base: oim
model:
  frames: {short_side: 384, long_side: 704}
  backbone: {frozen: layer1}
  proposals: {anchor_sizes: [32, 48, 72, 108, 162], anchor_ratios: [2.8], person_iou: 0.5, train_count: 128, test_count: 32}
  head: {pooling: align, roi_size: [8, 2], rois: 32, person_share: 0.6, identity_iou: 0.7, box_beta: 0.11, nms: 0.5, second_look: true}
  embedder: {batch_norm: true}
data: {collage: [288, 320], scale: [0.8, 1.3], brightness: [0.55, 1.4]}
train: {steps: 4000, optimizer: adamw, lr: 0.001, backbone_lr_scale: 0.12, weight_decay: 0.05, warmup: 0.05, decay: cosine, clip_norm: 10}
