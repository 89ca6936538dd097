# Sourced by the scripts beside it, which are submitted from the repository's root.
set -euo pipefail
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-} # a job that was given no GPU takes none

# Runs `./run.sh ARGUMENT...`. At SLURM's warning of the time limit, it saves, and the job is queued again.
run_or_requeue() {
  local child warned='' status=0
  ./run.sh "$@" &
  child=$!
  trap 'warned=1; kill -USR1 "$child"' USR1
  wait "$child" || status=$?
  if [[ -n $warned ]]; then
    wait "$child" || true
    scontrol requeue "$SLURM_JOB_ID"
    exit
  fi
  trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1
  return "$status"
}
