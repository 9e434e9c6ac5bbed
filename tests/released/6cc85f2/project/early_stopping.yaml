compile: false
data:
  eval_fraction: 0.25
  instruct_data: data/labels.jsonl
early_stopping:
  min_delta: 0.5
  patience: 3
eval_freq: 1
lora:
  rank: 2
  target_modules:
  - wv
max_steps: 8
model_id_or_path: ./models/gemma
num_ckpt_keep: 1
optim:
  eps: 0.0001
  lr: 0.01
param_dtype: float32
run_dir: runs/early_stopping
seq_len: 128
