# The second of the three runs that make the shipped `small` model, `--from` a run of `default-start`.
base: default-start
model:
  frames: {min_height: 60}
  backbone: {last_blocks: 1}
  crop_tail: true
  damping: 2
data: {collage: null, collages: null, scale: [0.5, 1.3], crops_per_picture: 40, trim: 0.12}
train: {steps: 6000, lr: 0.0025, backbone_lr_scale: 0.18, seed: 1}
