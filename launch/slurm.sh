#!/usr/bin/env bash
# Submits a run to Slurm, with a task for each GPU. It is requeued when it is preempted or runs out
# of time, if it has saved a later step meanwhile. All the nodes must share WORKDIR and the Python.
#
#   launch/slurm.sh [OPTION...] WORKDIR --config CONFIG [OVERRIDE...]
#
#   --nodes N         (default: 1)
#   --gpus N          on each node (default: 1)
#   --cpus N          for each GPU (default: 4)
#   --time LIMIT      of each stint, as sbatch takes it (default: 24:00:00)
#   --grace SECONDS   before the limit, to save in (default: 300)
#   --partition NAME, --account NAME
#   --python PATH     (default: $PYTHON, or python)
#   --print           show the commands, and run nothing
#
# sbatch reads any other setting from its own variables, such as SBATCH_QOS and SBATCH_CONSTRAINT.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=1 gpus=1 cpus=4 time=24:00:00 grace=300 partition='' account='' python=${PYTHON:-python}
read_options "nodes gpus cpus time grace partition account python" "$@"
for name in nodes gpus cpus grace; do need_count "--$name" "${!name}"; done

# Prints the seconds of a time limit, in any of sbatch's six forms. 0 is no limit.
seconds_of() {
    [[ $1 =~ ^(([0-9]+)-)?([0-9]+)(:([0-9]+))?(:([0-9]+))?$ ]] || return
    local days=${BASH_REMATCH[2]} a=${BASH_REMATCH[3]} b=${BASH_REMATCH[5]} c=${BASH_REMATCH[7]}
    if [[ -n $days$c ]]; then
        echo $(((10#0$days * 24 + 10#$a) * 3600 + 10#0$b * 60 + 10#0$c))
    else
        echo $((10#$a * 60 + 10#0$b))
    fi
}

if [[ ! $time =~ ^(UNLIMITED|INFINITE|unlimited|infinite)$ ]]; then
    limit=$(seconds_of "$time") || fail "--time must be minutes, H:MM:SS or DAYS-H:MM:SS."
    # Slurm may send its signal up to a minute early.
    ((limit == 0 || limit > grace + 60)) ||
        fail "--time $time leaves no time to train. It must be over a minute longer than --grace, which is $grace seconds."
fi

saved="printf '%s\\n' $(quoted "$workdir")/checkpoints/*/commit_success.txt"
if [[ $workdir == gs://* ]]; then
    code='import sys, etils.epath as e; print(*e.Path(sys.argv[1]).glob("*/commit_success.txt"), sep="\n")'
    saved=$(quoted "$python" -c "$code" "$workdir/checkpoints")
fi

submit=(sbatch --job-name=ssd_jax "--nodes=$nodes" "--ntasks-per-node=$gpus" "--gres=gpu:$gpus")
submit+=("--cpus-per-task=$cpus" "--time=$time" --requeue --open-mode=append)
submit+=("--signal=TERM@$grace" ${partition:+"--partition=$partition"} ${account:+"--account=$account"})

# --signal reaches the tasks alone, which save and exit with 143. scancel ends this script too.
# A task that is ended before its first step, or by another's crash, exits with 143 as well.
carry_out "$(quoted "${submit[@]}") <<'JOB'
#!/usr/bin/env bash
last_step() {
    $saved | sed -n 's|.*/\([0-9][0-9]*\)/commit_success.txt\$|\1|p' | sort -n | tail -n 1
}
before=\$(last_step)
$(quoted srun "--cpus-per-task=$cpus" "$python" "${trainer[@]}" --distributed)
status=\$?
if ((status == 143)); then
    after=\$(last_step)
    if ((\${after:-0} > \${before:-0})); then
        scontrol requeue \"\$SLURM_JOB_ID\"
    else
        echo 'No step was saved, so the job is not requeued. Mend any error above, or raise --time, or run prepare first.' >&2
    fi
fi
exit \$status
JOB"
