# BNNeck with the whole bag of tricks (Luo et al., 2019) on Market-1501. Needs a GPU.
base: pcb
model:
  crops: [256, 128]
  embedder: {kind: bnneck, neck: true, feature: f_i, softmax: {smoothing: 0.1}, triplet: 0.3, centre: 0.0005}
  distance: cosine
data: {per_identity: 4, shift: 10, erase: 0.5}
# 120 epochs of 12,936 crops, with a warm-up of 10 and decays after 40 and 70.
train: {steps: 24240, optimizer: adam, lr: 0.00035, backbone_lr_scale: 1, warmup: 0.0833, decay_at: [0.3333, 0.5833]}
