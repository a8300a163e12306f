#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@120

# Submit from the repository's root: sbatch examples/slurm.sh
# Ranks, devices and the address come from SLURM's variables. Two minutes before the time limit
# train_gpt gets SIGTERM and saves, and submitting again resumes.
set -e
srun build/bin/shardline doctor
srun build/examples/train_gpt --precision bf16 --layers 12 --width 768 --heads 12 --context 512 \
  --lr 6e-4 --steps 20000 --checkpoint "$PWD/checkpoint"
