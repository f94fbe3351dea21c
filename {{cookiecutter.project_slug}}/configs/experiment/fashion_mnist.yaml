# @package _global_
# python train.py experiment=fashion_mnist data.path=DIR
defaults:
  - override /data: idx
  - override /model: cnn
  - override /optimizer: muon

name: fashion_mnist
epochs: 7
batch_size: 128
holdout:
  val: 0.05
data:
  flip: true
model:
  channels: [16, 32, 64]
  depth: 2
  dropout: 0.2
  mirror: true
task:
  loss:
    label_smoothing: 0.1
scheduler:
  shape: linear
