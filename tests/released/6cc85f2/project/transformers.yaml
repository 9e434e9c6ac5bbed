backend: transformers
compile: false
data:
  eval_fraction: 0.25
  instruct_data: data/labels.jsonl
lora:
  rank: 2
  target_modules:
  - v_proj
max_steps: 4
model_id_or_path: ./models/llama
optim:
  eps: 0.0001
  lr: 0.01
param_dtype: float32
run_dir: runs/transformers
seq_len: 128
