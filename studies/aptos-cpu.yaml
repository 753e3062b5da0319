# A variant of the hybrid paper's study for a laptop: 224 px, and frozen backbones.
# Put Kaggle's APTOS 2019 files in data/aptos2019/.

name: aptos-cpu

data:
  source: table
  name: aptos
  path: ../data/aptos2019/train_images
  labels: ../data/aptos2019/train.csv
  size: 224

models:
  efficientnet_b4: &frozen
    frozen: true
    seeds: [42, 7, 123]
    decision_rule: expected
    training: {batch_size: 64, learning_rate: 0.001}
  swin_tiny: *frozen
  hybrid: *frozen

explainers:
  gradcam: {}

audit:
  seeds: [42]
  images_per_grade: 2
  steps: 16

report:
  primary: hybrid
