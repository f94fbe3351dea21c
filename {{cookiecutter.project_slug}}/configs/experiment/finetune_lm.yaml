# @package _global_
# python train.py experiment=finetune_lm data.path=FILE.jsonl        needs the hub extra
defaults:
  - override /data: jsonl
  - override /model: lora
  - override /task: language

name: finetune_lm
epochs: 1
batch_size: 8
log_every: 10
clip_norm: 1.0
checkpoint:
  trainable_only: true
data:
  tokenizer: ${model.name}
  revision: ${oc.select:model.revision,null}
optimizer:
  lr: 1.0e-3
  weight_decay: 0.0
task:
  length: 40
