# No weight decay on biases and norms. Add a rule with "+groups.head={match:[head],lr:0.01}".
no_decay:
  max_dims: 1
  weight_decay: 0.0
