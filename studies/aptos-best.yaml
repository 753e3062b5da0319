# The best fine-tuned and frozen APTOS graders that we found for two cores. See docs/aptos.md.
# Put Kaggle's APTOS 2019 files in data/aptos2019/.

name: aptos-best

data:
  source: table
  name: aptos
  path: ../data/aptos2019/train_images
  labels: ../data/aptos2019/train.csv
  size: 224
  duplicates: drop

models:
  frozen:
    architecture: [dinov2_small, swin_tiny, convnext_tiny.fb_in22k]
    frozen: true
    seeds: [42, 7, 123, 2024, 31337]
    head: [512]
    dropout: 0.75
    decision_rule: expected
    training:
      {batch_size: 64, learning_rate: 0.0003, max_epochs: 40, patience: 10, class_weights: false}
  efficientnet_b0:
    seeds: [42, 7]
    head: []
    dropout: 0.3
    decision_rule: expected
    training:
      max_epochs: 12
      patience: 8
      learning_rate: 0.0003
      plateau_patience: 1
      plateau_factor: 0.3
      class_weights: false

explainers:
  gradcam: {}

audit:
  seeds: [42]
  images_per_grade: 2
  metrics: [disk]
