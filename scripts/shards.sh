#!/usr/bin/env bash
# A sharded sweep over N, without Slurm. Under another scheduler, run one `psim run` command in each
# array task, and merge when all have finished. A rerun computes only the incomplete shards.
#
#   shards.sh OUTPUT_DIRECTORY
set -euo pipefail
output_directory=${1:?usage: shards.sh OUTPUT_DIRECTORY}
shard_count=4

mkdir -p -- "$output_directory"
cd -- "$output_directory"
seq 0 $((shard_count - 1)) | xargs -P 2 -I{} \
    psim run --scenario output-noise --sweep n=50:800:5:log --alpha-max 20 --seed 1 \
    --shard "{}/$shard_count" -o "shard-{}.h5" --threads 1 --quiet
psim merge . -o result.h5
