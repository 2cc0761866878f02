title: BNNeck's tricks, one at a time
base: bnneck-quick
variants:
  baseline:
    model: {backbone.last_stride: 2, embedder: {neck: false, triplet: 0.3, centre: 0, softmax.smoothing: 0}}
    data: {per_identity: 4, erase: 0}
    train.warmup: 0
  warm-up: {train.warmup: 0.0833}
  random erasing: {after: warm-up, data.erase: 0.5}
  label smoothing: {after: random erasing, model.embedder.softmax.smoothing: 0.1}
  last stride 1: {after: label smoothing, model.backbone.last_stride: 1}
  neck: {after: last stride 1, model.embedder.neck: true}
  centre loss: {after: neck, model.embedder.centre: 0.0005}
  f_i, Euclidean: {after: neck, model.distance: euclidean}
  f_t, cosine: {after: neck, model.embedder.feature: f_t}
  f_t, Euclidean: {after: neck, model.embedder.feature: f_t, model.distance: euclidean}
  # The total number of samples is the same at every batch size.
  batch 32: {after: neck, train: {batch: 32, accumulate: false}}
  batch 128: {after: neck, train.batch: 128}
  96 × 32 crops: {after: neck, model.crops: [96, 32]}
  192 × 64 crops: {after: neck, model.crops: [192, 64]}
