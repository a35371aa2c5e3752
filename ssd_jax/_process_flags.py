"""The flags that make several processes one job, which `train` and `sample` share."""

import argparse
import logging
import re
import signal

from ssd_jax._errors import InputError, explained


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes, each with the same command").add_argument
    add("--distributed", action="store_true", help="find the others: on a TPU pod, Slurm or MPI")
    add("--coordinator", metavar="HOST:PORT", help="or say where process 0 listens")
    add("--num_processes", type=int, help="with --coordinator")
    add("--process_id", type=int, help="with --coordinator; from 0")


def join(args: argparse.Namespace, stops_at_once: bool = False) -> bool:
    """Returns whether this process is the one that prints."""
    given = args.coordinator, args.num_processes, args.process_id
    if given == (None, None, None):
        if not args.distributed:
            return True
    elif None in given or not re.fullmatch(r"\S+:\d+", args.coordinator):
        raise InputError("--coordinator HOST:PORT, --num_processes and --process_id go together.")
    from ssd_jax import parallel  # after --help, since it imports JAX

    mend = "Check --coordinator, --num_processes and --process_id, or give them."
    with explained("Can't join the other processes", mend):
        parallel.join(*given)
    if stops_at_once:  # JAX has taken SIGTERM, for a trainer to save on
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not parallel.is_first():
        logging.getLogger("ssd_jax").setLevel(logging.ERROR)
    return parallel.is_first()
