#!/bin/bash
# Runs a sweep on several nodes with Ray's launcher, and requeues itself until the sweep is done.
#   sbatch multi-node.sbatch EXPERIMENT.yaml RUN_DIRECTORY [OPTIONS OF popseg sweep]
# Keep --exclusive: the launcher ends with `ray stop`, which stops every Ray process of yours on a node.
#SBATCH --job-name=popseg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --gres=gpu:4
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%h) != NO ]]; then
    echo "This job may share its nodes, where \`ray stop\` would stop another job's Ray. Submit it with --exclusive." >&2
    exit 2
fi
export POPSEG_FEATURE_CACHE="${POPSEG_FEATURE_CACHE:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/popseg-$UID}"
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled HF_HUB_OFFLINE=1
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
address="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):6379"
end_time=$(date +%s --date="$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)")

# `timeout` sends SIGTERM five minutes before the time limit, less the time that Ray takes to start.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    ray symmetric-run --address "$address" --min-nodes "$SLURM_JOB_NUM_NODES" \
    --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" -- \
    timeout --preserve-status $((end_time - $(date +%s) - 300)) \
    popseg sweep "$1" --out "$2" --address auto "${@:3}"
status=$?
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
