#!/bin/bash
# One run, then its score:   sbatch --gpus 1 slurm/train.sbatch experiments/competitive.yaml [--set KEY=VALUE]...
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=2:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
source slurm/common.sh

run=${OUTPUTS_DIR:-outputs}/slurm-$SLURM_JOB_ID
train_and_score "$run" "$@"
