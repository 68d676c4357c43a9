# popseg search examples/search.yaml --out runs/search
dataset: shapes
methods: pop
folds: [0, 1]
shots: 1
seeds: [0, 1, 2]
search:
  trials: 12
  space:
    lambda: {low: 0.1, high: 30, log: true}
    update.lr: {low: 0.001, high: 0.1, log: true}
    update.steps: [60, 120, 240]
