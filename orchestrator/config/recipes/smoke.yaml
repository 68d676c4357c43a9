# Tests the pipeline in a minute or so, with no download. Its scores mean nothing.
seeds: [0, 1]
precision: fp32
data: {val_images: 12}
encoder: {backbone: tiny, weights: random, decoder: linear, width: 32}
views: {size: 32, fit: stretch}
base: {steps: 8, batch_size: 4, optimizer: adamw, lr: 0.003, weight_decay: 0.01, decay_power: 0.9}
update:
  steps: 4
  batch_size: 2
  optimizer: sgd
  lr: 0.01
  weight_decay: 0.0001
  decay_power: 0
  base_views: 1
  support_views: 1
per_dataset:
  coco:
    encoder: {width: 96}
    update: {distinct: false}
  ade20k:
    encoder: {width: 160}
  shapes:
    update: {min_area: 256}
