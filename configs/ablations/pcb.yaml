title: PCB's refined pooling and stripe count
base: pcb-cpu
variants:
  6 stripes: {}
  refined part pooling: {model.embedder.kind: rpp}
  1 stripe: {model.embedder.stripes: 1}
  2 stripes: {model.embedder.stripes: 2}
  4 stripes: {model.embedder.stripes: 4}
  8 stripes: {model.embedder.stripes: 8}
  12 stripes: {model.embedder.stripes: 12}
