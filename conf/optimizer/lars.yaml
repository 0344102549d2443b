name: lars
lr: 1.2
weight_decay: 1.0e-6
