#!/bin/bash
# Train with spare servers. The job's last SERVERS nodes are servers, and the others run the ranks.
#
#   sbatch example/slurm/train.sbatch python example/pytorch/train_digits.py
#   SERVERS=2 sbatch --nodes=6 --ntasks-per-node=8 example/slurm/train.sbatch python train.py
#
# A job without servers needs none of this: `srun python train.py` is enough.
#
#SBATCH --job-name=byteps
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=2
# Without the next line, Slurm would give each task one processor, but a server needs many.
#SBATCH --exclusive
# At the time limit, srun kills its tasks at once. The next line sends them SIGTERM a minute earlier,
# so that they can save a checkpoint.
#SBATCH --signal=TERM@60
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
servers=${SERVERS:-1}
workers=$((${#nodes[@]} - servers))
if (($# == 0 || servers < 1 || workers < 2)); then
  echo "This script needs a command, at least one server, and two more nodes for the ranks." >&2
  exit 2
fi

export DMLC_NUM_WORKER=$workers DMLC_NUM_SERVER=$servers
export DMLC_PS_ROOT_URI DMLC_PS_ROOT_PORT=$((10000 + SLURM_JOB_ID % 10000))
# The scheduler runs here, on the first node. This node may resolve its own name to a loopback
# address, so the second node looks the name up.
DMLC_PS_ROOT_URI=$(srun --nodes=1 --ntasks=1 --nodelist="${nodes[1]}" \
  getent ahosts "${nodes[0]}" | awk 'NR == 1 { print $1 }')
BYTEPS_JOB_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export BYTEPS_JOB_TOKEN

commas() { local IFS=,; echo "$*"; }

DMLC_ROLE=scheduler bpslaunch &
DMLC_ROLE=server srun --nodes="$servers" --ntasks="$servers" --ntasks-per-node=1 \
  --nodelist="$(commas "${nodes[@]:workers}")" bpslaunch &
srun --nodes="$workers" --ntasks=$((workers * SLURM_NTASKS_PER_NODE)) --kill-on-bad-exit \
  --nodelist="$(commas "${nodes[@]:0:workers}")" "$@"
wait
