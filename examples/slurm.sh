#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue

# Submit from the repository's root: sbatch examples/slurm.sh
# Ranks, devices and the address come from SLURM's variables. Ask for GPUs by node: --gpus-per-task
# hides each rank's GPU from its neighbours, and NCCL then fails or loses NVLink.
# About three minutes before the time limit the ranks get SIGUSR1. train_gpt's save_if_preempted()
# then saves after the next step, and it stops. Submitting again resumes, and so does a requeue.
set -e
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # some versions of srun do not inherit it
srun build/bin/shardline doctor
srun build/examples/train_gpt --precision bf16 --layers 12 --width 768 --heads 12 --context 512 \
  --lr 6e-4 --steps 20000 --checkpoint "$PWD/checkpoint"
