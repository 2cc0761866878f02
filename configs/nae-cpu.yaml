# The network of `nae`, reduced for an hour on a CPU as `oim-cpu` is.
base: oim-cpu
model:
  backbone: {split: layer3}
  head: {reduce: max}
  embedder: {kind: norm_aware, initial_slope: 4, oim: {temperature: 0.07, queue: 500}}
  confidence_weighting: true
