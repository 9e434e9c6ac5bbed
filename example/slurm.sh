#!/bin/bash
# Several machines under Slurm:  sbatch example/slurm.sh example/7B.yaml [--key value ...]
# Add your partition and account, and submit it from the repository's root with your Python
# environment active. Submit it again to resume. docs/status.md says what has run on which hardware.
#SBATCH --job-name=lean-finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
# Ten minutes before the limit, the run finishes its step, saves and exits.
#SBATCH --signal=TERM@600
# A job that is requeued resumes, and adds to its log.
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Time to save after a signal. PyTorch 2.11 ignores it, and allows 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570

# One torchrun on each machine starts a rank for each GPU.
srun --cpus-per-task "$SLURM_CPUS_ON_NODE" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29400" --rdzv-id "$SLURM_JOB_ID" \
    train.py "$@"
