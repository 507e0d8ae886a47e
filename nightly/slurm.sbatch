#!/usr/bin/env bash
# Submit it from the checkout, after `make install`: sbatch nightly/slurm.sbatch
# Set the partition and the GPU's name for your cluster. The history must be on a file system that every node sees.
#SBATCH --job-name=tmabench-nightly
#SBATCH --gpus=h100:1
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --dependency=singleton
#SBATCH --mail-type=FAIL

cd "$SLURM_SUBMIT_DIR" || exit 2
export PATH="$PWD/.venv/bin:$PATH"
exec nightly/run configs/llama-3-8b.toml "$HOME/tmabench-history" "$HOME/tmabench-reports/$(date +%F)"
