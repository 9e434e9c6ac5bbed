# Learning from a reward on a CPU. No row has an answer, and the held-out things and colours are new.
#   python example/colours.py runs/colours-data
#   finetune train example/colours.yaml
#   finetune eval runs/colours --rewards example/colours.py:is_the_colour
model_id_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/colours

data:
  instruct_data: runs/colours-data/train.jsonl
  eval_instruct_data: runs/colours-data/eval.jsonl

reinforcement:
  rewards: [example/colours.py:is_the_colour]
  max_tokens: 4

seq_len: 512
max_steps: 8
eval_freq: 4
optim:
  lr: 5.0e-4
  schedule: constant
