# The best fine-tuned and frozen RetinaMNIST graders that we found for two cores. See docs/aptos.md.

name: retinamnist-best

data:
  source: medmnist
  size: 224

models:
  frozen:
    architecture: [dinov2_small, swin_tiny]
    frozen: true
    seeds: [42, 7, 123, 2024, 31337]
    head: [512]
    dropout: 0.75
    training:
      {batch_size: 64, learning_rate: 0.0003, max_epochs: 40, patience: 10, class_weights: false}
  efficientnet_b0:
    seeds: [42, 7]
    head: []
    dropout: 0.3
    training:
      max_epochs: 15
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
