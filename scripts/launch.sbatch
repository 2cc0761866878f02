#!/usr/bin/env bash
# From the checkout, with its environment active:
#   sbatch scripts/launch.sbatch train seqnet --data datasets/cuhk-sysu --out runs/seqnet
# At the time limit, SIGTERM makes training save. Submit the same command again to resume.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@120
set -euo pipefail

FIRST="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export FIRST MACHINES="$SLURM_JOB_NUM_NODES"
srun bash -c 'MACHINE="$SLURM_NODEID" exec scripts/launch-torchrun "$@"' launch "$@"
