#!/bin/bash
# Eight workers share one sweep. From the environment that has phasetrace, with the arguments of `phasetrace trace`:
#
#   sbatch examples/sweep.slurm pythia-12b --checkpoints 60 --layers all --out /shared/runs/pythia-12b
#
# The run must be in a folder that every node sees. If the time runs out, submit it again.
#SBATCH --job-name=phasetrace
#SBATCH --array=0-7
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --requeue

set -euo pipefail

# A node reports all of its memory as free, so the job's own share is given, less a tenth.
memory=()
if [[ "${SLURM_MEM_PER_NODE:-0}" -gt 0 ]]; then
  memory=(--memory "$((SLURM_MEM_PER_NODE * 9 / 10))MiB")
fi

exec phasetrace trace "$@" ${memory[@]+"${memory[@]}"}
