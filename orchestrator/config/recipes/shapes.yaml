# The demo: a tiny network, trained from scratch on the generated shapes.
methods: [pop, ft]
shots: [1, 5]
seeds: [0, 1]
precision: fp32
encoder: {backbone: tiny, weights: random, decoder: linear, width: 48}
views: {size: 64, fit: stretch}
base:
  steps: 300
  batch_size: 8
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.01
  decay_power: 0.9
  orthogonality: 1
  episode_area: 256
update:
  steps: 120
  batch_size: 8
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.01
  decay_power: 0.9
  orthogonality: 1
  min_area: 256
  pool_images: 32
  base_views: 1
  support_views: 2
