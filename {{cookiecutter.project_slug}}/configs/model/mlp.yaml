_target_: models.mlp.MLP
hidden: [256, 128]
dropout: 0.0
