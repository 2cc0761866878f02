# The norm-aware embedding (Chen et al., CVPR 2020) on CUHK-SYSU. Needs a GPU.
base: oim
model:
  frames: {short_side: 900, long_side: 1500, resize: torchvision}
  backbone: {split: layer3, frozen_norm: none}
  proposals: {channels: 1024, anchor_sizes: [32, 64, 128, 256, 512], test_count: 300}
  head: {pooling: align, aligned: false, person_share: 0.5, reduce: max, box_norm: true}
  embedder: {kind: norm_aware, oim: {temperature: 0.03333333333333333}}
  confidence_weighting: true
# 20 epochs of 11,206 frames, with a warm-up of one and a decay after 16.
train: {steps: 44820, batch: 5, full_batch: 5, lr: 0.003, warmup: 0.05, clip_norm: 10}
