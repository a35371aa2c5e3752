# shellcheck shell=bash
# What the launchers share. Each reads its own options, and then WORKDIR and the trainer's arguments.

# Prints the comment at the top of the launcher.
usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

fail() {
    echo "error: $1 See $0 --help." >&2
    exit 2
}

# Quotes its arguments, so that a shell reads them back as they are.
quoted() {
    local words
    printf -v words '%q ' "$@"
    printf '%s' "${words% }"
}

need_count() {
    [[ $2 =~ ^[1-9][0-9]*$ ]] || fail "$1 must be a whole number above 0."
}

# read_options "NAME..." ARGUMENT...
# Sets a variable for each --NAME VALUE, and `print`, `workdir` and the array `trainer`.
# shellcheck disable=SC2034  # the launchers use them
read_options() {
    local known=" $1 " option
    shift
    print=false
    while [[ ${1-} == -* ]]; do
        option=${1%%=*}
        option=${option#--}
        if [[ $1 == --help || $1 == -h ]]; then
            usage
            exit 0
        elif [[ $1 == --print ]]; then
            print=true
        elif [[ $known != *" $option "* ]]; then
            fail "There is no option $1 before WORKDIR."
        elif [[ $1 == *=* ]]; then
            printf -v "$option" '%s' "${1#*=}"
        else
            (($# > 1)) || fail "$1 needs a value."
            printf -v "$option" '%s' "$2"
            shift
        fi
        shift
    done
    (($# > 1)) || fail "Give WORKDIR, and then --config."
    workdir=${1%/}
    shift
    trainer=(-m ssd_jax.train --workdir "$workdir")
    for option in "$@"; do
        if [[ $option == --print ]]; then
            print=true
        elif [[ $option =~ ^--([a-z]+)(=|$) && $known == *" ${BASH_REMATCH[1]} "* ]]; then
            fail "Give --${BASH_REMATCH[1]} before WORKDIR."
        else
            trainer+=("$option")
        fi
    done
}

# Runs a script, or with --print shows it.
carry_out() {
    if $print; then printf '%s\n' "$1"; else bash -euc "$1"; fi
}
