compile: false
data:
  eval_fraction: 0.2
  instruct_data: data/train.jsonl:3,data/eval.jsonl:1
eval_freq: 4
lora:
  rank: 2
  target_modules:
  - wq
  - w2
max_steps: 8
model_id_or_path: ./models/llama
optim:
  eps: 0.0001
  lr: 0.01
  name: schedule_free
  pct_start: 0.75
param_dtype: float32
run_dir: runs/schedule_free
seq_len: 128
