#!/bin/bash
# Copies the finished jobs of RUN_DIRECTORY/fold* into RUN_DIRECTORY, and writes the tables over those folds.
#   sbatch join-folds.sbatch EXPERIMENT.yaml RUN_DIRECTORY
#SBATCH --job-name=popseg-report
#SBATCH --mem=8G
#SBATCH --time=01:00:00
set -euo pipefail

folds=
for fold_directory in "$2"/fold[0-9]*; do
    popseg report "$fold_directory" --copy-to "$2" >/dev/null
    folds+="${fold_directory##*/fold},"
done
popseg sweep "$1" --out "$2" --folds "$folds" # Every job is done, so this only writes the report.
