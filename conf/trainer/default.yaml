# Every argument of lightning.Trainer, so that none needs a `+`.
accelerator: auto
strategy: auto
devices: 1
num_nodes: 1
precision: auto # bf16 where the hardware has it; else float16 on CUDA, float32 elsewhere
sync_batchnorm: auto # always for SimCLR; otherwise where a device has fewer than 32 samples
benchmark: auto # on CUDA, unless deterministic
logger: auto # TensorBoard, in the run folder
callbacks: null
plugins: null
fast_dev_run: false
max_epochs: null
min_epochs: null
max_steps: -1
min_steps: null
max_time: null
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
limit_predict_batches: null
overfit_batches: 0.0
val_check_interval: null
check_val_every_n_epoch: 1
num_sanity_val_steps: 0
log_every_n_steps: 50
enable_checkpointing: true
enable_progress_bar: true
enable_model_summary: false
enable_autolog_hparams: false
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: null
deterministic: null
inference_mode: true
use_distributed_sampler: true
profiler: null
detect_anomaly: false
barebones: false
reload_dataloaders_every_n_epochs: 0
default_root_dir: null
model_registry: null
