# popseg search examples/search-voc.yaml --out runs/search-voc
dataset: voc
recipe: lite
methods: pop
shots: 1
seeds: [0, 1]
search:
  trials: 12
  space:
    lambda: {low: 0.3, high: 100, log: true}
    update.lr: {low: 0.0005, high: 0.02, log: true}
    update.steps: {low: 100, high: 900}
