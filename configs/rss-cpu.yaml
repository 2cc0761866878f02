# The network, crop stage and loss of `rss`, reduced for an hour on a CPU as `oim-cpu` is.
base: oim-cpu
model:
  backbone: {name: vgg16, pretrained: timm/vgg16.tv_in1k, split: layer3, frozen: layer2}
  proposals: {channels: 256}
  head: {roi_size: [7, 7]}
  # fc8 alone converges too slowly on a CPU, so the embedder also reads conv3 and conv4.
  embedder: {kind: pyramid, levels: [layer1, layer2, tail], stripes: 3, oim: null, softmax: {background: true, sampled: 30}}
  # A background class gives all people a common mean direction, which whitening removes.
  whitening: true
train: {crop_stage: 0.1, lr: 0.002, backbone_lr_scale: 0.01}
