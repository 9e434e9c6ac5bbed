# Function calling on a CPU. Every row has the same system prompt and tools, which are computed once.
#   python example/tool_calls.py runs/tools-data
#   finetune train example/tool_calls.yaml
#   finetune eval runs/tools --show 3
model_id_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml  # SmolLM2's own template has no place for tools
run_dir: runs/tools

data:
  instruct_data: runs/tools-data/train.jsonl
  eval_instruct_data: runs/tools-data/eval.jsonl

seq_len: 4096
max_steps: 20
optim:
  lr: 1.0e-3
