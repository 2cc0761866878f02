# `bnneck` on ResNet-18, for half an hour on a CPU.
base: bnneck-quick
model:
  crops: [192, 64]
  backbone: {last_stride: 1, last_blocks: 1}
  mirror: true
  whitening: true
  damping: 2
data: {shift: 6}
