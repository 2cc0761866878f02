# The joint network and OIM loss, sized to train in minutes on a laptop's CPU.
base: oim-cpu
model:
  backbone: {name: resnet18, pretrained: timm/resnet18.tv_in1k, split: layer3}
  proposals: {channels: 128, test_count: 64}
  head: {rois: 44, spatial: true}
  embedder: {kind: pyramid, dim: 256, levels: [layer1, layer2, layer3, tail], stripes: 3, oim: {temperature: 0.07, queue: 500}}
  person_height: 96
  whitening: true
data: {scale: [0.87, 1.15]}
train: {steps: 6000, backbone_lr_scale: 0.3}
