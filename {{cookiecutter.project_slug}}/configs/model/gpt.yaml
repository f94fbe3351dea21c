_target_: models.gpt.GPT
layers: 4
heads: 4
width: 128
dropout: 0.0
