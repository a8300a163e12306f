#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue

# Submit it with your program: sbatch examples/slurm_python.sh examples/resume.py --steps 100000
set -e
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # some versions of srun do not inherit it
srun shardline doctor
srun python "$@"
