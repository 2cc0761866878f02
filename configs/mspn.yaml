# The multi-shape part network on Market-1501, on the schedule of `bnneck`. Needs a GPU.
base: bnneck
model:
  crops: [384, 128]
  backbone: {last_stride: 2, dropblock: 0.1}
  embedder: {kind: mspn, dim: 256, vertical: true, softmax: {smoothing: 0}, triplet: null}
data: {per_identity: null, shift: 0, erase: 0}
