# PCB with refined part pooling: 60 epochs of `pcb`, 5 of the part classifier alone, and 10 of everything.
base: pcb
model.embedder: {kind: rpp, stages: [60, 5, 10]}
train.steps: 15150
