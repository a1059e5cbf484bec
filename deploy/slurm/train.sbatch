#!/bin/bash
# Checks the fabric, then runs a PyTorch program with NCCL sending through uccl-py. From an
# environment that has both installed, on a file system that the nodes share:
#
#     sbatch deploy/slurm/train.sbatch examples/torch_ddp.py --backend nccl
#
#SBATCH --job-name=uccl-py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:30:00
# A login node's small memlock limit would otherwise follow the job.
#SBATCH --propagate=NONE
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch train.sbatch PROGRAM.py [ARGUMENT...]" >&2
    exit 2
fi

exports=$(uccl-bench env)
eval "$exports"
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}

srun uccl-bench doctor

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
srun --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "${nodes%%$'\n'*}:$((29000 + SLURM_JOB_ID % 1000))" \
    "$@"
