# The hybrid paper's study: EfficientNet-B4, Swin-T and their fusion, fine-tuned at 384 px.
# It needs a GPU in practice. Put Kaggle's APTOS 2019 files in data/aptos2019/.

name: aptos

data:
  source: table
  name: aptos
  path: ../data/aptos2019/train_images
  labels: ../data/aptos2019/train.csv
  size: 384

models:  # a backbone's `training` defaults to the paper's recipe
  efficientnet_b4: {}
  swin_tiny: {}
  hybrid: {}

explainers:
  gradcam: {}

report:
  primary: hybrid
