batch_size: 2
compile: false
data:
  dataset_config: data/images
  eval_fraction: 0.15
eval_freq: 4
lora:
  rank: 2
  target_modules:
  - to_q
  - to_v
  - to_out.0
max_steps: 8
model_id_or_path: ./models/cogview4
optim:
  eps: 0.0001
  lr: 0.05
param_dtype: float32
run_dir: runs/diffusion
