# The 2016 preprint of the OIM paper: VGG16, a crop stage and the random-sampling softmax. Needs a GPU.
base: oim
model:
  backbone: {name: vgg16, pretrained: timm/vgg16.tv_in1k, split: layer3}
  head: {roi_size: [7, 7]}
  embedder: {oim: null, softmax: {background: true, sampled: 100}}
  crops: [224, 112]
train: {crop_stage: 0.2}
