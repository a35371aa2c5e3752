"""A lock for a bucket, which has none: an object that its holder keeps rewriting."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator

import tensorstore

log = logging.getLogger(__name__)

_KEY = ".lease"
_SECONDS_BETWEEN_RENEWALS = 15.0
_RENEWALS_MISSED_BY_THE_DEAD = 3


class Taken(Exception):
    """Another process holds the lease."""


@contextlib.contextmanager
def leased(url: str) -> Iterator[threading.Event]:
    """Yields an event that is set if this process stalls for so long that another takes over."""
    store = tensorstore.KvStore.open(f"{url}/").result()
    found = store.read(_KEY).result()
    generation, lost, leaving = found.stamp.generation, threading.Event(), threading.Event()

    def write(value: bytes | None) -> bool:
        """Succeeds only if nobody has written since this process last looked."""
        nonlocal generation
        written = store.write(_KEY, value, if_equal=generation).result().generation
        generation = written or generation
        return bool(written)

    def renew() -> None:
        while not leaving.wait(_SECONDS_BETWEEN_RENEWALS):
            with contextlib.suppress(ValueError):  # tensorstore's error for a dropped connection
                if not write(uuid.uuid4().bytes):
                    lost.set()

    if found.state == "value":
        seconds = _SECONDS_BETWEEN_RENEWALS * _RENEWALS_MISSED_BY_THE_DEAD
        log.info(f"Waiting {seconds:.0f} s, to see whether the last process in {url} is alive.")
        time.sleep(seconds)
    if not write(uuid.uuid4().bytes):
        raise Taken
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lost
    finally:
        leaving.set()
        renewer.join()
        write(None)
