# The papers' settings, and POP's release where its paper is silent.
seeds: [0, 1, 2, 3, 4]
encoder: {backbone: resnet50.tv_in1k, decoder: pyramid, width: 512}
views: {size: 473, fit: pad, scale: [0.9, 1.1]}
base:
  epochs: 50
  batch_size: 8
  optimizer: sgd
  lr: 0.01
  backbone_lr: 0.001
  weight_decay: 0.0001
  decay_power: 0.9
update:
  epochs: 500
  batch_size: 2
  optimizer: sgd
  lr: 0.01
  weight_decay: 0.0001
  decay_power: 0
  label_stride: 4  # Two rows and two columns of pixels in each cell.
  # The release augments afresh at every step. These bound the views that the feature cache holds.
  pool_images: 128
  base_views: 2
  support_views: 16
per_protocol:
  diam:
    views: {size: 417, fit: black-pad}
per_dataset:
  coco:
    views: {scale: [0.8, 1.25]}
    update: {batch_size: 8, distinct: false, base_views: 1, support_views: 8}
  ade20k:
    encoder: {backbone: mit-b0, decoder: segformer, width: 256}
    views: {size: 512, fit: short-side, scale: [0.5, 2.0], colour_jitter: true, max_class_share: 0.75}
    head: {dropout: 0.1}
    base:
      steps: 40000
      batch_size: 16
      optimizer: adamw
      lr: 0.0006
      backbone_lr: 0.00006
      weight_decay: 0.01
      no_decay: layer-norms
      decay_power: 1
      warmup_steps: 1500
      clip: null
      average_over: all
  shapes:
    update: {min_area: 256}
