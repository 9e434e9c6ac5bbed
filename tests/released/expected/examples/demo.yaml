# `make demo`: teaches a small model to turn cafe orders into JSON, on a CPU.
model_id_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/demo

data:  # written by: python example/orders.py runs/demo-data
  instruct_data: runs/demo-data/train.jsonl
  eval_instruct_data: runs/demo-data/eval.jsonl

seq_len: 512
max_steps: 60
optim:
  lr: 1.0e-3
