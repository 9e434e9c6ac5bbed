compile: false
data:
  eval_instruct_data: data/eval.jsonl
  instruct_data: data/train.jsonl
eval_freq: 4
lora:
  rank: 2
  train_tokens:
  - <|im_end|>
max_steps: 8
model_id_or_path: ./models/llama
optim:
  eps: 0.0001
  lr: 0.01
param_dtype: float32
run_dir: runs/lora
seq_len: 128
