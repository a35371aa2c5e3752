#!/usr/bin/env bash
# Trains on this machine's devices, detached from the terminal, so that the run outlives a logout.
#
#   launch/one_host.sh WORKDIR --config e2e [overrides...]
#
# The output is added to WORKDIR.log. The same command resumes the run. PYTHON picks the interpreter.
set -euo pipefail

if (($# < 2)) || [[ $1 == -* ]]; then
    echo "usage: $0 WORKDIR --config CONFIG [overrides...]" >&2
    exit 2
fi
workdir=${1%/}
shift

mkdir -p "$(dirname "$workdir")"
nohup "${PYTHON:-python}" -m ssd_jax.train --workdir "$workdir" "$@" >>"$workdir.log" 2>&1 </dev/null &
echo "Started process $!. Its output and any errors go to $workdir.log" >&2
