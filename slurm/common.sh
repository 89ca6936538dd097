# Sourced by the scripts beside it, which are submitted from the repository's root.
set -euo pipefail
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-} # a job that was given no GPU takes none

# An array's last task has the array's own id, which would queue every task again.
requeue() {
  local job=$SLURM_JOB_ID
  [[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  scontrol requeue "$job"
  exit
}

# Runs `./run.sh ARGUMENT...` in the background, since bash handles a signal only between commands.
# At SLURM's warning of the time limit, training saves and a rollout ends.
run_until_warned() {
  local child status=0
  [[ -z $warned ]] || requeue
  ./run.sh "$@" &
  child=$!
  trap 'warned=1; kill -USR1 "$child" 2>/dev/null || true' USR1
  wait "$child" || status=$?
  if [[ -n $warned ]]; then
    status=0
    wait "$child" || status=$?
  fi
  ((status == 0)) || [[ -z $warned ]] || requeue
  return "$status"
}

# train_and_score RUN ARGUMENT...: the job is queued again until both are done.
train_and_score() {
  local warned=''
  run_until_warned train "${@:2}" --output "$1"
  run_until_warned rollout "$1" --episodes "${EPISODES:-1000}"
}
