# POP as its authors last ran it.
extends: paper
update: {label_stride: 1}
per_dataset:
  voc:
    encoder: {backbone: resnet50s.gluon_in1k}
  coco:
    encoder: {backbone: resnet50s.gluon_in1k}
    base: {batch_size: 16}
    update: {batch_size: 2}
