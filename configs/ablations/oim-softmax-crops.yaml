title: The OIM loss against the softmax, on crops
base: bnneck-quick
variants:
  softmax:
    model.embedder: {kind: projection, batch_norm: true, triplet: null, softmax.smoothing: 0}
    data.per_identity: null
    curve: true
  random-sampling softmax: {model.embedder.softmax.sampled: 30, curve: true}
  OIM: {model.embedder.oim: {temperature: 0.07, queue: 0}, curve: true}
