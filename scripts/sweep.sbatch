#!/bin/bash
# Run a sweep as a single job. If it reaches the time limit, resubmit it to resume.
#
#   sbatch sweep.sbatch
#
#SBATCH --job-name=psim-sweep
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append

# With exec, Slurm's signals reach psim, which then saves a checkpoint.
exec psim run --scenario output-noise --sweep lam=0:0.4:9 --seed 1 -o sweep.h5
