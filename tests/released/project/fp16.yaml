compile: false
data:
  eval_instruct_data: data/eval.jsonl
  instruct_data: data/train.jsonl
eval_freq: 4
lora:
  rank: 2
  target_modules:
  - wq
  - w2
max_steps: 8
model_id_or_path: ./models/native
optim:
  eps: 0.0001
  lr: 0.01
param_dtype: float16
run_dir: runs/fp16
seq_len: 128
