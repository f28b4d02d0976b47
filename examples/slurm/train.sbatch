#!/bin/bash
# Trains on one node, saves when it is preempted or near its time limit, and goes on in the requeued job.
#
#   sbatch examples/slurm/train.sbatch llamafactory-cli train config.yaml
#   NPROC_PER_NODE=8 sbatch examples/slurm/train.sbatch swift sft config.yaml
#
# Submit it from the repository's root. docs/guides/preemption.md says what the config needs.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@360

export TRAINFEED_SAVE_ON_SIGNAL=true
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 # seconds from SIGTERM until torchrun kills the ranks

trap : TERM USR1 # on preemption this script is signalled too, and must outlast the step
srun bash examples/slurm/wait_for_ranks.sh "$@"
status=$?
if [ "$status" -eq 143 ] || [ "$status" -eq 138 ]; then # SIGTERM or SIGUSR1. A run that failed by itself is not tried again.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
