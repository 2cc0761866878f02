# `seqnet` with the anchors, RoI shape and embedder of `fast`. It has never been trained. Needs a GPU.
base: seqnet
model:
  frames: {resize: area}
  backbone: {last_stride: 1, frozen_norm: all}
  proposals: {anchor_sizes: [40, 64, 102, 164, 262, 420], anchor_ratios: [1.8, 2.8], person_iou: 0.5}
  head: {aligned: true, roi_size: [18, 6], identity_iou: 0.7, box_norm: false, second_look: true}
  embedder: {kind: pyramid, levels: [layer2, layer3, tail], stripes: 3, triplet: 0.3}
  crops: [288, 96]
  whitening: true
