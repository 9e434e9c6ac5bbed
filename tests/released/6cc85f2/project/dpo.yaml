compile: false
data:
  eval_fraction: 0.25
  instruct_data: data/pairs.jsonl
lora:
  rank: 2
  target_modules:
  - wv
max_steps: 4
model_id_or_path: ./models/llama
optim:
  eps: 0.0001
  lr: 0.01
param_dtype: float32
preference:
  loss: dpo
resume:
  load: weights
  path: runs/defaults
run_dir: runs/dpo
seq_len: 128
