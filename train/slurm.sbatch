#!/bin/bash
# From the checkout: sbatch --nodes=N train/slurm.sbatch --config-name gpt3_20b 'model.data.data_prefix=[PREFIX]'
# A job that stalls or crashes goes back in the queue, at most MAX_RESTARTS times, and resumes from its checkpoint.
#SBATCH --job-name=megatron_gpt
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM five minutes before the time limit. It must leave room for two steps and a checkpoint.
#SBATCH --signal=TERM@300
set -euo pipefail
: "${MAX_RESTARTS:=20}" "${SLURM_RESTART_COUNT:=0}"

export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron's tensor parallelism relies on launch order
# So that a link error reaches the log. Your own level wins, also from NCCL's files.
grep -qs '^NCCL_DEBUG=' "${NCCL_CONF_FILE:-${HOME-}/.nccl.conf}" /etc/nccl.conf || export NCCL_DEBUG="${NCCL_DEBUG-WARN}"

# srun returns the highest status, which is that of a rank that it killed. So a rank whose failure a restart cannot
# cure (2: bad input; 3: no progress in several attempts) leaves its status in a file. The trap keeps this shell alive
# through the signals that are meant for the rank.
export FINAL_STATUS_FILE="$PWD/.slurm-$SLURM_JOB_ID-$SLURM_RESTART_COUNT.status"
rank='trap : TERM USR1; "$@"; status=$?; case $status in 2 | 3) echo $status >>"$FINAL_STATUS_FILE";; esac; exit $status'

# Without --kill-on-bad-exit, the other ranks keep waiting for one that has failed.
status=0
srun --kill-on-bad-exit=1 bash -c "$rank" rank python train/megatron_gpt_pretraining.py "$@" \
    trainer.num_nodes="$SLURM_NNODES" trainer.devices="$SLURM_NTASKS_PER_NODE" || status=$?

if ((status == 0)); then
    exit 0
elif [[ -e $FINAL_STATUS_FILE ]]; then
    status=$(head -n 1 "$FINAL_STATUS_FILE")
    rm "$FINAL_STATUS_FILE"
    echo "Not requeued: a restart would not help (status $status)." >&2
elif ((SLURM_RESTART_COUNT >= MAX_RESTARTS)); then
    echo "Not requeued: MAX_RESTARTS is $MAX_RESTARTS (status $status)." >&2
elif [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == COMPLETING ]]; then
    echo "Not requeued: Slurm is ending the job (status $status)." >&2  # a requeue would undo an scancel
else
    echo "Requeueing after status $status." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
