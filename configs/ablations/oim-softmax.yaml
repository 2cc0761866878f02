title: The OIM loss against the softmax, on scenes
base: fast
variants:
  OIM: {model.whitening: false, model.embedder: {kind: projection, batch_norm: true}, curve: true}
  softmax: {model.embedder.oim: null, curve: true}
  random-sampling softmax: {after: softmax, model.embedder.softmax.sampled: 30, curve: true}
  no queue: {model.embedder.oim.queue: 0}
  30 sub-sampled entries: {model.embedder.oim.subsample: 30}
  128 dimensions: {model.embedder.dim: 128}
  512 dimensions: {model.embedder.dim: 512}
  1024 dimensions: {model.embedder.dim: 1024}
  2048 dimensions: {model.embedder.dim: 2048}
