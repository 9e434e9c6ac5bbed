# LoRA on Mistral 7B, on one or more GPUs:
#   torchrun --nproc-per-node 8 train.py example/7B.yaml
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
model_id_or_path: mistralai/Mistral-7B-Instruct-v0.3
run_dir: runs/mistral-7b

data:
  instruct_data: data/train.jsonl  # your conversations; see docs/data.md
  eval_fraction: 0.02

seq_len: 8192
packs_per_step: 8  # 65,536 tokens a step, on any number of GPUs
epochs: 2

lora:
  rank: 16
optim:
  lr: 1.0e-4

eval_freq: 50
ckpt_freq: 100
