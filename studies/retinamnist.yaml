# The audit paper's study: 8 models and 40 images, with the draws that lime and shap make.
# It downloads RetinaMNIST. For a local file, add: --config data='{path: FILE.npz}'

name: retinamnist

data:
  source: medmnist
  size: 64

models:
  cnn: {architecture: compact_cnn, seeds: [42, 7, 123, 2024, 31337]}
  resnet18: {architecture: resnet18, seeds: [42, 7, 123]}

explainers:
  gradcam: {}
  gradcam_8x8: {method: gradcam, layer: penultimate}
  lime: {}
  shap: {}

sampling: library

audit:
  images_per_grade: 8

statistics:
  unit: image  # as in the paper; for patients, give data.metadata and `auto`
