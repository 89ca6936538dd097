#!/bin/bash
# A job for each game and seed:   sbatch --gpus 1 slurm/sweep.sbatch experiments/competitive.yaml
# The array's size is the games times the seeds. Afterwards:   ./run.sh report outputs/slurm-ID
#SBATCH --array=0-17
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=2:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
source slurm/common.sh

IFS=, read -ra games <<<"${GAMES:-coinrun,bigfish,miner,chaser,starpilot,plunder}"
game=${games[SLURM_ARRAY_TASK_ID % ${#games[@]}]}
seed=$((SLURM_ARRAY_TASK_ID / ${#games[@]}))
run=${OUTPUTS_DIR:-outputs}/slurm-$SLURM_ARRAY_JOB_ID/${game}_seed$seed
train_and_score "$run" "$@" --set "config.env_config.env_name=$game" --set "config.seed=$seed"
