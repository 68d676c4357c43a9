#!/bin/bash
# Submits a job array with one task for each fold, and a last job that joins the folds into one report.
#   bash folds.sh EXPERIMENT.yaml RUN_DIRECTORY [FOLDS, default 0-3] [OPTIONS OF sbatch]
set -euo pipefail
experiment=$1 run_directory=$2 folds=${3:-0-3} sbatch_options=("${@:4}")

array_id=$(sbatch --parsable --array="$folds" --gres=gpu:1 --cpus-per-task=16 --mem=64G "${sbatch_options[@]}" \
    "$(dirname "$0")/one-node.sbatch" "$experiment" "$run_directory")
sbatch --dependency="afterok:${array_id%%;*}" --kill-on-invalid-dep=yes "${sbatch_options[@]}" \
    "$(dirname "$0")/join-folds.sbatch" "$experiment" "$run_directory"
