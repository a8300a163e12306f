#!/bin/bash
#PBS -l select=2
#PBS -l place=scatter
#PBS -l walltime=01:00:00

# For PBS with Cray PALS. Submit from the repository's root: qsub examples/pbs.sh
# Ranks and devices come from PALS's variables, and the address from PBS_NODEFILE.
# Five minutes before the wall time, `timeout` sends each rank SIGTERM. train_gpt's save_if_preempted()
# then saves after the next step, and it stops. Submitting again resumes.
set -e
cd "$PBS_O_WORKDIR"
gpus_per_node=4
ranks=$(($(sort -u "$PBS_NODEFILE" | wc -l) * gpus_per_node))
export WORLD_SIZE=$ranks  # PALS does not always say
mpiexec -n "$ranks" --ppn "$gpus_per_node" build/bin/shardline doctor
mpiexec -n "$ranks" --ppn "$gpus_per_node" timeout --foreground --preserve-status $((55 * 60 - SECONDS)) \
  build/examples/train_gpt --precision bf16 --layers 12 --width 768 --heads 12 --context 512 --lr 6e-4 \
  --steps 20000 --checkpoint "$PWD/checkpoint"
