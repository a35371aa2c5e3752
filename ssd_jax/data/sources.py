"""Finds a corpus (files, a download or the toy one) and reads its documents."""

import glob
import hashlib
import logging
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

from ssd_jax._caches import cache_folder
from ssd_jax._config import DataConfig
from ssd_jax._errors import InputError, explained
from ssd_jax.data.files import SUFFIXES, check_size, read_records
from ssd_jax.data.toy import toy_corpus

log = logging.getLogger(__name__)


def read_documents(config: DataConfig) -> list[str]:
    if config.path:
        paths = _find_files(config.path)
    elif config.url:
        paths = [_download(config.url)]
    elif config.toy_documents:
        return toy_corpus(config.toy_documents)
    else:
        raise InputError("There is no data to train on. Set --config.data.path to your text.")

    check_size(paths)
    documents: list[str] = []
    for path in paths:
        texts = [
            record.text.strip() for record in read_records(path, [config.column], config.text_unit)
        ]
        if not any(texts):
            raise InputError(f"{path} has no text in the column {config.column!r}.")
        if not all(texts):
            log.warning("%s: skipped %d rows that have no text.", path, texts.count(""))
        documents += filter(None, texts)
    return documents


def _find_files(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
    files: set[Path] = set()
    for match in matches:
        files.update(_files_in(match) if match.is_dir() else [match])
    if not files and path.is_dir():
        raise InputError(f"The folder {path} has no file that ends in {', '.join(SUFFIXES)}.")
    if not files:
        raise InputError(f"No file, folder or glob match for data.path: {pattern}")
    return sorted(files)


def _files_in(folder: Path) -> list[Path]:
    # Unlike Path.rglob, glob leaves out hidden files and folders.
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    files = sorted(path for path in paths if path.is_file())
    others = [path for path in files if path.suffix.lower() not in SUFFIXES]
    if others:
        log.warning("Skipped %d files of other kinds, such as %s.", len(others), others[0])
    return [path for path in files if path.suffix.lower() in SUFFIXES]


def _download(url: str) -> Path:
    folder = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    target = folder / (Path(urllib.parse.urlparse(url).path).name or "data.txt")
    if not target.exists():
        log.info("Downloading %s to %s", url, target)
        folder.mkdir(parents=True, exist_ok=True)
        with (
            explained(f"Can't download {url}", "Get it another way, and set --config.data.path."),
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            urllib.request.urlopen(url, timeout=60) as response,
        ):
            # read() with no size raises when the body is cut short, and the rename is atomic.
            partial = Path(scratch, target.name)
            partial.write_bytes(response.read())
            partial.rename(target)
    return target
