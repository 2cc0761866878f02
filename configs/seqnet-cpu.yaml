# The network of `seqnet`, reduced for an hour on a CPU as `oim-cpu` is.
base: nae-cpu
model.first_head: {nms: 0.5, box_weight: 1}
