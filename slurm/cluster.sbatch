#!/bin/bash
# One model on a Ray cluster of several nodes:
#   sbatch --nodes 2 --gpus-per-node 4 slurm/cluster.sbatch experiments/competitive.yaml --set config.num_learners=8
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --mem=64G
#SBATCH --time=2:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
source slurm/common.sh

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(getent ahostsv4 "$head" | awk 'NR == 1 {print $1}'):$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n') # or anyone on the network could run code
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
# A stock `ray start` would call cloud metadata addresses.
ray=(.venv/bin/python -m procgen_kit.cluster.node --block --num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "${SLURM_GPUS_ON_NODE:-0}")
ray+=(--min-worker-port 0 --max-worker-port 0 --object-store-memory 1000000000)
on() { srun --overlap --cpus-per-task "$SLURM_CPUS_PER_TASK" "$@"; }

on --nodes 1 --ntasks 1 --nodelist "$head" "${ray[@]}" --head --port "${address#*:}" --include-dashboard false &
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  on --nodes "$others" --ntasks "$others" --exclude "$head" "${ray[@]}" --address "$address" &
fi
timeout 300 .venv/bin/python - "$address" "$SLURM_JOB_NUM_NODES" <<'END'
import sys, time, ray

time.sleep(5)
ray.init(sys.argv[1], logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
END

run=${OUTPUTS_DIR:-outputs}/slurm-$SLURM_JOB_ID
train_and_score "$run" "$@" --ray-address "$address"
