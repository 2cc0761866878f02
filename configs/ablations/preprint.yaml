title: The preprint's crop stage and random-sampling softmax
base: rss-cpu
variants:
  no crop stage: {model.whitening: false, train.crop_stage: 0, model.embedder.softmax.sampled: null}
  crop stage: {train.crop_stage: 0.2}
  crop stage and random sampling: {after: crop stage, model.embedder.softmax.sampled: 30}
