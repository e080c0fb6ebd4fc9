#!/bin/bash
# From the checkout: sbatch --nodes=N train/slurm.sbatch --config-name gpt3_20b 'model.data.data_prefix=[PREFIX]'
#SBATCH --job-name=megatron_gpt
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --open-mode=append
# SIGTERM five minutes before the time limit. It must leave room for two steps and a checkpoint.
#SBATCH --signal=TERM@300
set -euo pipefail

export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron's tensor parallelism relies on launch order

# Without --kill-on-bad-exit, the other ranks keep waiting for one that has failed.
srun --kill-on-bad-exit=1 python train/megatron_gpt_pretraining.py "$@" \
    trainer.num_nodes="$SLURM_NNODES" trainer.devices="$SLURM_NTASKS_PER_NODE"
