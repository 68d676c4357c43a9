# popseg search examples/search-mine.yaml --out runs/search-mine
dataset: voc
recipe: lite
methods: pop-mine
shots: [1, 5]
seeds: 5
search:
  trials: 8
  metric: harmonic_miou
  first_rung: 4
  space:
    mine.threshold: {low: 0.33, high: 0.5}
    mine.confidence: {low: 0, high: 1.5}
    mine.margin: {low: 0.3, high: 1.7}
    mine.decay: {low: 0.00002, high: 0.0001, log: true}
