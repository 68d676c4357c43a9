# Real results on a laptop CPU: short schedules read the stored features of a frozen DINOv2.
# Mirroring is the only augmentation, so two views of each image are all that there are.
seeds: [0, 1, 2, 3, 4]
encoder: {backbone: vit_small_patch14_dinov2.lvd142m, frozen: true, decoder: linear, width: 256}
views: {size: 308, fit: stretch}
head: {hidden: 128}
base:
  steps: 500
  batch_size: 8
  optimizer: adamw
  lr: 0.002
  weight_decay: 0.01
  decay_power: 0.9
  views: 2
update:
  steps: 600
  batch_size: 2
  optimizer: adamw
  lr: 0.005
  weight_decay: 0.0001
  decay_power: 0.9
  label_stride: 7
  base_views: 2
  support_views: 2
per_dataset:
  own:  # A class may be far smaller in the picture than VOC's objects are.
    views: {size: 448}
  coco:
    base: {steps: 2000}
    update: {steps: 2400, distinct: false}
  ade20k:
    base: {steps: 2000}
  shapes:
    update: {min_area: 256}
