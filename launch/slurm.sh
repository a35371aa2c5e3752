#!/usr/bin/env bash
# Submits a run to Slurm, with a task for each GPU. It is requeued when it is preempted or runs out
# of time, and goes on from its last checkpoint. All the nodes must share WORKDIR and the Python.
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

submit=(sbatch --job-name=ssd_jax "--nodes=$nodes" "--ntasks-per-node=$gpus" "--gres=gpu:$gpus")
submit+=("--cpus-per-task=$cpus" "--time=$time" --requeue --open-mode=append)
submit+=("--signal=TERM@$grace" ${partition:+"--partition=$partition"} ${account:+"--account=$account"})

# --signal reaches the tasks alone, which save and exit with 143. scancel ends this script too.
carry_out "$(quoted "${submit[@]}") <<'JOB'
#!/usr/bin/env bash
$(quoted srun "--cpus-per-task=$cpus" "$python" "${trainer[@]}" --distributed)
status=\$?
if ((status == 143)); then scontrol requeue \"\$SLURM_JOB_ID\"; fi
exit \$status
JOB"
