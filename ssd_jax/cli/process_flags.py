"""The flags that make several processes one job, which `train` and `sample` share."""

import argparse
import hashlib
import logging
import os
import re
import tempfile
from pathlib import Path

import filelock

from ssd_jax.utils.errors import InputError, explained

_SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_held: list[object] = []  # locks, kept until the process exits


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes, each with the same command").add_argument
    add(
        "--distributed",
        action="store_true",
        help="find the other processes automatically, on a TPU pod or under Slurm or Open MPI 4",
    )
    add("--coordinator", metavar="HOST:PORT", help="the address that process 0 listens on")
    add("--num_processes", type=int, help="the number of processes, with --coordinator")
    add("--process_id", type=int, help="this process's index from 0, with --coordinator")


def _lock_rank(coordinator: str | None, index: int | None) -> None:
    """Locks this process's rank, since JAX ends a running job if a second process claims it."""
    user = os.path.expanduser("~")  # another user's lock file could not be opened
    place = [user, coordinator, index, *map(os.environ.get, _SCHEDULER_VARIABLES)]
    name = hashlib.sha256(ascii(place).encode()).hexdigest()[:16]
    lock = filelock.FileLock(Path(tempfile.gettempdir(), f"ssd_jax_{name}.lock"))
    try:
        _held.append(lock.acquire(blocking=False))
    except filelock.Timeout:
        remedy = "Give this job another port." if coordinator else "Stop that one first."
        raise InputError(f"A job that is running here has this process's place. {remedy}") from None


def join(args: argparse.Namespace) -> bool:
    """Joins the other processes, if the flags ask to. Returns whether this process prints."""
    given = args.coordinator, args.num_processes, args.process_id
    if given == (None, None, None):
        if not args.distributed:
            return True
    elif None in given or not re.fullmatch(r"\S+:\d+", args.coordinator):
        raise InputError("--coordinator HOST:PORT, --num_processes and --process_id go together.")
    _lock_rank(args.coordinator, args.process_id)
    from ssd_jax import parallel  # after --help, since it imports JAX

    remedy = "Check --coordinator, --num_processes and --process_id, or give them."
    with explained("Can't join the other processes", remedy):
        parallel.join(*given)
    if not parallel.is_first():
        logging.getLogger("ssd_jax").setLevel(logging.ERROR)
    return parallel.is_first()
