# `nae` on PRW: 18 epochs of 5,704 frames, with a warm-up of one and a decay after 16.
base: nae
model.embedder.oim.queue: 500
train: {steps: 20520, warmup: 0.0556, decay_at: [0.8889]}
