# LoRA on Wan 2.1, a text-to-video model. It needs: pip install ".[diffusion]"
#   finetune train example/diffusion.yaml
# These settings are a starting point: no published checkpoint has been trained with them.
model_id_or_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
run_dir: runs/wan

data:
  dataset_config: data/clips  # a.mp4 with a.txt beside it, or a dataset JSON file; see docs/diffusion.md
  eval_fraction: 0.05

packs_per_step: 4  # samples a step, on any number of GPUs
max_steps: 1000

lora:
  rank: 32
  scaling: 1.0
  target_modules: [to_q, to_k, to_v, to_out.0]
optim:
  lr: 1.0e-4
  weight_decay: 1.0e-4

eval_freq: 100
ckpt_freq: 250
