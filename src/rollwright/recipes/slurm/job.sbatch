#!/usr/bin/env bash
# Submit from a folder that every node sees, with Rollwright's environment active:
#   sbatch job.sbatch config.toml [FLAGS]
#SBATCH --job-name=rollwright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The run saves a checkpoint on this signal, so leave time for a step and a save.
#SBATCH --signal=B:USR1@900
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"

# Ray listens on the nodes' network, so only those who know this job's token may use it.
RAY_AUTH_TOKEN="$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

steps=()
start_ray() {
  srun --nodes=1 --ntasks=1 --overlap --nodelist="$1" ray start --block "${@:2}" &
  steps+=($!)
}
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
for _ in $(seq 120); do
  (exec 3<>"/dev/tcp/${nodes[0]}/$port") 2>/dev/null && break
  sleep 1
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$address"
done

# The same command resumes, so a requeued job needs nothing else.
rollwright train "$@" --cluster.address "$address" &
run=$!
stopped=0
trap 'stopped=1; kill -USR1 "$run"' USR1
trap 'kill -TERM "$run"' TERM # from scancel, or from a pre-emption, after which Slurm requeues the job itself
status=0
wait "$run" || status=$?
while kill -0 "$run" 2>/dev/null; do # a signal ends the wait, and the run is still saving
  status=0
  wait "$run" || status=$?
done

if ((stopped && status != 0)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
