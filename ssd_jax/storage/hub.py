"""Uploads an exported model to the Hugging Face Hub."""

import fnmatch
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ssd_jax.config.rules import check_value
from ssd_jax.storage.card import HUB_ID, license_of
from ssd_jax.storage.export import SETTINGS_FILES
from ssd_jax.storage.licenses import UNKNOWN_LICENSE
from ssd_jax.utils.errors import InputError, explained

log = logging.getLogger(__name__)

# An earlier model's files that would be taken for this one's.
_STALE = ("classifiers/*", "chat_template.jinja", *SETTINGS_FILES)


def push(repo_id: str, export: Callable[[Path], None], private: bool, overwrite: bool) -> str:
    """Uploads the folder that `export` writes, and returns the model's address."""
    import huggingface_hub

    if not (isinstance(repo_id, str) and HUB_ID.fullmatch(repo_id)):
        raise InputError(f"A Hub id has the form owner/name, and {repo_id!r} does not.")
    private, overwrite = (
        check_value("private", private, bool),
        check_value("overwrite", overwrite, bool),
    )
    mend = "Check the name and the connection, and log in with `hf auth login`."
    with tempfile.TemporaryDirectory() as scratch:
        export(folder := Path(scratch, "model"))
        if license_of((folder / "README.md").read_bytes()) in ("", UNKNOWN_LICENSE):
            log.warning(
                "The card names no licence. Give one with --license, or license= in Python."
            )
        with explained(f"Can't push to {repo_id}", mend):
            api = huggingface_hub.HfApi()
            address = api.create_repo(repo_id, private=private, exist_ok=True)
            found = api.repo_info(repo_id)
            _check_visibility(repo_id, found, private)
            if not overwrite:
                _check_nothing_is_replaced(repo_id, api.list_repo_files(repo_id), folder)
            api.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                delete_patterns=list(_STALE) if overwrite else None,
                parent_commit=found.sha,  # so that it fails if someone has pushed meanwhile
            )
    return str(address)


def _check_visibility(repo_id: str, found: Any, private: bool) -> None:
    """Creating a repository that exists doesn't change who can see it."""
    if private and not found.private:
        raise InputError(
            f"{repo_id} is public, so nothing was pushed. Make it private on the Hub, or give "
            "another name. To publish the model, add --public, or private=False in Python."
        )
    if found.private and not private:
        log.warning(f"{repo_id} is private, and stays so until you change that on the Hub.")


def _check_nothing_is_replaced(repo_id: str, theirs: list[str], folder: Path) -> None:
    ours = [x for x in theirs if (folder / x).exists()]
    if clashes := sorted({*ours, *(x for each in _STALE for x in fnmatch.filter(theirs, each))}):
        what = "a model" if "config.json" in clashes else "files"
        raise InputError(
            f"{repo_id} has {what} already, and a push would replace {', '.join(clashes[:5])}. "
            "Give another name, or add --overwrite, or overwrite=True in Python."
        )
