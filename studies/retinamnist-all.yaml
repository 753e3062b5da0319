# Every test image of RetinaMNIST, for one compact CNN.
# RetinaMNIST names no patients. To make them the unit, add: --config data='{metadata: FILE.csv}'

name: retinamnist-all

data:
  source: medmnist
  size: 64

audit:
  images_per_grade: all
  images_per_job: 100
