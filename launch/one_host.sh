#!/usr/bin/env bash
# Trains on this machine, detached from the terminal. The same command resumes the run.
#
#   launch/one_host.sh [OPTION...] WORKDIR --config CONFIG [OVERRIDE...]
#
#   --processes N   one for each GPU (default: one for them all)
#   --port PORT     on 127.0.0.1, where the processes meet (default: 12355); one for each job
#   --python PATH   (default: $PYTHON, or python)
#   --log FILE      gets the output (default: WORKDIR.log, or for gs:// its last part here)
#   --print         show the commands, and run nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

processes=1 port=12355 python=${PYTHON:-python} log=
read_options "processes port python log" "$@"
need_count --processes "$processes"
need_count --port "$port"
if [[ -z $log && $workdir == gs://* ]]; then log=${workdir##*/}.log; fi
log=${log:-$workdir.log}

script="mkdir -p $(quoted "$(dirname "$log")")"
for ((index = 0; index < processes; index++)); do
    command=(nohup "$python" "${trainer[@]}")
    if ((processes > 1)); then
        command=(env "JAX_LOCAL_DEVICE_IDS=$index" "${command[@]}" --coordinator "127.0.0.1:$port")
        command+=(--num_processes "$processes" --process_id "$index")
    fi
    script+=$'\n'"$(quoted "${command[@]}") >>$(quoted "$log") 2>&1 </dev/null &"
    script+=$'\n''echo "Started process $!." >&2'
done
carry_out "$script"
$print || echo "Output and errors go to $log. To save and stop, kill any of the processes." >&2
