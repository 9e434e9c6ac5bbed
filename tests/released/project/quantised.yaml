base_dtype: nf4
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
model_id_or_path: ./models/llama
optim:
  eps: 0.0001
  lr: 0.01
param_dtype: float32
run_dir: runs/quantised
seq_len: 128
