#!/usr/bin/env bash
# Starts a run on every host of a TPU VM or pod that exists, detached. After a preemption, create
# the TPU again and repeat the command. On a pod, WORKDIR must be at gs://, or on a shared disk.
#
#   launch/tpu.sh --name TPU --zone ZONE [OPTION...] WORKDIR --config CONFIG [OVERRIDE...]
#
#   --data FOLDER      on the hosts, for downloads and tokens, such as an attached disk (default:
#                      the home folder, on a boot disk of 100 GiB)
#   --project ID       (default: gcloud's own)
#   --repository URL   of ssd_jax's git repository, to install it afresh in ~/ssd_jax_venv
#   --python PATH      on the hosts, 3.11 or later, to make that environment. TPU VMs have only
#                      3.10, so by default uv downloads 3.12.
#   --print            show the commands, and run nothing
#
# Paths are the hosts' own. Each host's output goes to its ~/ssd_jax.log.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

name='' zone='' project='' repository='' python='' data=''
read_options "name zone project repository python data" "$@"
[[ -n $name && -n $zone ]] || fail "Give --name and --zone."
[[ $data != *://* ]] || fail "--data must be on a disk, since the tokens are memory-mapped."
given=" ${trainer[*]} "
if [[ -z $data && $given =~ [\ =/]ssdlm_paper(\.py)?\  && ! $given =~ --config\.data\.(path|tfds|cache)[\ =] ]]; then
    fail "OpenWebText takes over 100 GB, more than a boot disk has. Give --data a folder on a larger disk."
fi

on_every_host() {
    quoted gcloud compute tpus tpu-vm ssh "$name" "--zone=$zone" ${project:+"--project=$project"} \
        --worker=all "--command=$1"
}

script=
if [[ -n $repository ]]; then
    package="ssd_jax[tpu,datasets] @ git+${repository#git+}"
    # An environment that was kept would have pip take an older commit for this one.
    install="rm -rf ssd_jax_venv && "
    if [[ -n $python ]]; then
        install+="$(quoted "$python") -m venv ssd_jax_venv"
    else
        install+="python3 -m pip install --quiet --user uv"
        install+=" && python3 -m uv venv --quiet --seed --python 3.12 ssd_jax_venv"
    fi
    install+=" && ssd_jax_venv/bin/pip install --quiet $(quoted "$package")"
    script="$(on_every_host "$install")"$'\n'
fi
start="nohup ssd_jax_venv/bin/python $(quoted "${trainer[@]}") --distributed"
ready="test -x ssd_jax_venv/bin/python"
if [[ -n $data ]]; then
    ready+=" && mkdir -p -- $(quoted "$data") && data=\$(cd -- $(quoted "$data") && pwd)"
    # The Hub's token stays where `hf auth login` put it.
    # shellcheck disable=SC2016  # the hosts expand these
    ready+=' && export HF_TOKEN_PATH="${HF_TOKEN_PATH:-${HF_HOME:-$HOME/.cache/huggingface}/token}"'
    # shellcheck disable=SC2016
    ready+=' XDG_CACHE_HOME="$data" HF_HOME="$data/huggingface" TFDS_DATA_DIR="$data/tensorflow_datasets"'
fi
script+=$(on_every_host "$ready && { $start >>ssd_jax.log 2>&1 </dev/null & }")
carry_out "$script"
