#!/bin/bash
# Runs a sweep on one node, and requeues itself before each time limit until the sweep is done.
#   sbatch one-node.sbatch EXPERIMENT.yaml RUN_DIRECTORY [OPTIONS OF popseg sweep]
#SBATCH --job-name=popseg
#SBATCH --nodes=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# The feature cache is large and can be recomputed, so it belongs on the node's own disk.
export POPSEG_FEATURE_CACHE="${POPSEG_FEATURE_CACHE:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/popseg-$UID}"

# Each task of a job array runs one fold, in a run directory of its own.
fold=${SLURM_ARRAY_TASK_ID:-}
popseg sweep "$1" --out "$2${fold:+/fold$fold}" ${fold:+--folds "$fold"} "${@:3}" &
sweep_pid=$!
is_time_limit=0
trap 'is_time_limit=1; kill -TERM $sweep_pid' USR1
# After scancel or a preemption, the sweep saves its checkpoints, and Slurm decides whether it runs again.
trap 'kill -TERM $sweep_pid' TERM

# A signal ends `wait` early.
while wait $sweep_pid; status=$?; kill -0 $sweep_pid 2>/dev/null; do :; done
if ((is_time_limit && status > 128)); then
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${fold:+_$fold}"
fi
exit $status
