# `fast` as a two-step network, which embeds crops: the first of the three runs that make `small`.
base: fast
model:
  backbone: {frozen_norm: none}
  proposals: {anchor_sizes: [21, 32, 48, 72, 108, 162], anchor_ratios: [2.6]}
  head: {roi_size: [6, 2], rois: 48, person_share: 0.4}
  embedder: {dim: 192, levels: [layer2, layer3, tail], stripes: 4, oim: null, softmax: {smoothing: 0.1}}
  embed_crops: true
  crops: [128, 48]
  person_height: null
data: {collage: [304, 304], collages: 2950, scale: [0.45, 1.3], brightness: [0.78, 1.25], crops_per_picture: 64, shift: 5, erase: 0.3, neighbours: 0.3, blank: 0.02}
train: {steps: 7000, batch: 1, full_batch: 1, lr: 0.003, backbone_lr_scale: 0.2, warmup: 0.03, clip_norm: 30}
