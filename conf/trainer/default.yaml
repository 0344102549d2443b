# What differs from lightning.Trainer's defaults. Its other arguments can be set too, and need no `+`.
devices: 1
precision: auto # bf16 where the hardware has it; else float16 on CUDA, float32 elsewhere
sync_batchnorm: auto # always for SimCLR; otherwise where a device has fewer than 32 samples
benchmark: auto # on CUDA, unless deterministic
logger: auto # the one that `logger=` chooses
num_sanity_val_steps: 0
log_every_n_steps: 50
enable_model_summary: false
enable_autolog_hparams: false
