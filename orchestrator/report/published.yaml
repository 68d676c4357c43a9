# Scores published by other authors. They are never used as measured scores.
# A row is Base, Novel and Total mIoU for each number of shots, or mIoU and mAcc where there are no shots.
# `recipe` is the popseg recipe that reproduces the source's settings; `differs` says why none does for a method.
# `lambdas` gives, for each regulariser weight, the value whose scores are compared with the source's.
- short: POP paper
  source: >-
    Liu et al., Learning Orthogonal Prototypes for Generalized Few-shot Semantic Segmentation, CVPR 2023,
    Tables 1 to 4. It used a deep-stem ResNet-50, where the paper recipe has torchvision's.
  recipe: paper
  lambdas: {update.orthogonality: 10, triplet.weight: 1}
  differs:
    ft: ours is reimplemented, on POP's schedule
    ft-triplet: ours is reimplemented, on POP's schedule
    bam: ours settles conflicts between novel classes by its own rule
    panet: ours is remoulded by its own rule
    pfenet: ours is remoulded by its own rule
    canet: ours is remoulded by its own rule
  voc:
    canet: {1: [8.73, 2.42, 7.23], 5: [9.05, 1.52, 7.26]}
    pfenet: {1: [8.32, 2.67, 6.97], 5: [8.83, 1.89, 7.18]}
    panet: {1: [31.88, 11.25, 26.97], 5: [32.95, 15.25, 28.74]}
    bam: {1: [73.62, 32.96, 63.94], 5: [73.57, 34.35, 64.23]}
    capl: {1: [65.48, 18.85, 54.38], 5: [66.14, 22.41, 55.72], 10: [69.09, 27.17, 59.11]}
    ft: {1: [66.84, 18.82, 55.41], 5: [72.03, 46.40, 65.93], 10: [73.02, 52.55, 68.14]}
    ft-triplet: {1: [66.41, 19.71, 55.31], 5: [71.31, 50.46, 66.35], 10: [72.87, 57.00, 69.10]}
    pop-filtered: {1: [67.73, 19.85, 56.45], 5: [71.34, 43.48, 64.71], 10: [72.23, 50.49, 67.05]}
    pop: {1: [73.92, 35.51, 64.77], 5: [74.78, 55.87, 70.28], 10: [74.99, 58.77, 71.13]}
    pop-pro: {1: [72.37, 18.71, 59.59], 5: [73.39, 46.99, 67.10]}
    pop-pro-ort: {1: [72.82, 23.65, 61.11], 5: [73.76, 50.69, 68.27]}
    pop-pro-ort-res: {1: [73.11, 32.29, 63.39], 5: [74.32, 53.46, 69.36]}
    pop-rl: {1: [73.10, 35.08, 64.04], 5: [74.39, 54.81, 69.73]}
    pop-rs: {1: [72.86, 27.74, 62.12], 5: [74.31, 52.12, 69.03]}
  coco:
    capl: {1: [44.61, 7.05, 35.46], 5: [45.24, 11.05, 36.80], 10: [45.51, 10.82, 36.95]}
    ft: {1: [43.42, 8.94, 34.90], 5: [47.18, 24.72, 41.63], 10: [48.18, 30.03, 43.70]}
    ft-triplet: {1: [43.64, 9.23, 35.14], 5: [46.61, 28.84, 41.36], 10: [46.61, 34.49, 43.27]}
    pop-filtered: {1: [47.09, 7.27, 37.26], 5: [48.61, 20.07, 41.56], 10: [49.13, 26.48, 43.54]}
    pop: {1: [54.71, 15.31, 44.98], 5: [54.90, 29.97, 48.75], 10: [55.01, 35.05, 50.08]}
  # Printed Totals that disagree with their own row, and the value that the row implies.
  errata:
    - {dataset: voc, method: pop-filtered, shot: 1, total: 56.33}
    - {dataset: coco, method: capl, shot: 1, total: 35.34}
    - {dataset: coco, method: ft-triplet, shot: 5, total: 42.22}
    - {dataset: coco, method: ft-triplet, shot: 10, total: 43.62}

- short: POP release
  source: >-
    MODELS.md of github.com/lsa1997/POP at 3bc375c, after a fix to its cropping. It keeps the epoch with the
    best Total on validation, where ours is the last step.
  recipe: released
  lambdas: {update.orthogonality: 10}
  voc:
    pop: {1: [73.81, 36.74, 64.98], 5: [74.74, 56.55, 70.41], 10: [75.15, 60.06, 71.56]}
  coco:
    pop: {1: [54.24, 23.89, 46.75], 5: [54.59, 36.77, 50.19], 10: [54.62, 38.91, 50.74]}

- short: DIaM and BCM
  source: >-
    The READMEs of github.com/sinahmr/DIaM (Hajimiri et al., CVPR 2023) and github.com/IBM/BCM (Sakai et al.,
    NeurIPS 2024). Total is computed here from their Base and Novel. Their base model has a deep stem and, on VOC,
    trains on 5,953 images.
  recipe: released
  protocol: diam
  lambdas: {diam.distillation: 100}
  voc:
    diam: {1: [70.89, 35.11, 53.00], 5: [70.85, 55.31, 63.08]}
    bcm: {1: [71.15, 41.12, 56.14], 5: [71.23, 55.37, 63.30]}
  coco:
    diam: {1: [48.28, 17.22, 32.75], 5: [48.37, 28.73, 38.55]}
    bcm: {1: [49.43, 18.28, 33.86], 5: [49.88, 30.57, 40.23]}

- short: Fixed-prototype paper
  source: >-
    Chen et al., A Study on Fixed Orthogonal Prototype Classifier for Semantic Segmentation, Table 1. Its text
    credits 34.3 to OP alone; its table, followed here, to RT alone.
  recipe: paper
  lambdas: {contrast.weight: 0.1}
  differs:
    rt: the paper gives no λ, and its Eq. 3 is constant as printed
    op-rt: the paper gives no λ, and its Eq. 3 is constant as printed
  ade20k:
    linear: {null: [33.4, 44.4]}
    op: {null: [33.5, 44.4]}
    rt: {null: [34.3, 45.6]}
    op-rt: {null: [35.1, 48.0]}
