"""Reads texts from TensorFlow Datasets, without needing TensorFlow."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ssd_jax.config.sections import DataConfig
from ssd_jax.data.text_files import check_length, find_column, no_column
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import user_path

_HUB = "huggingface:"
_READ_AT_ONCE = 256


class TfdsDataset:
    def __init__(self, config: DataConfig) -> None:
        self._config, folder = config, user_path(config.tfds)
        self._is_folder = folder.is_dir() or "://" in config.tfds
        self.address = str(folder.resolve()) if folder.is_dir() else config.tfds

    def files(self) -> list[Path]:
        """The dataset's local files. A Hub dataset lists none, or each run would ask the Hub."""
        if self.address.startswith(_HUB):
            return []
        return sorted(path for path in Path(self._builder.data_dir).glob("*") if path.is_file())

    @functools.cached_property
    def _builder(self) -> Any:
        if self.address.startswith(_HUB) and not importlib.util.find_spec("datasets"):
            raise InputError(f"{self.address} needs the `datasets` extra, or else set data.path.")
        import tensorflow_datasets as tfds  # takes seconds

        remedy = "Give its name, or the folder that has its dataset_info.json."
        with explained(f"Can't open the TFDS dataset {self._config.tfds}", remedy):
            if self._is_folder:
                return tfds.builder_from_directory(self.address)
            builder = tfds.builder(self.address, try_gcs=False)
        if not builder.is_prepared():
            with (
                explained(f"Can't download and prepare the TFDS dataset {self.address}"),
                contextlib.redirect_stdout(sys.stderr),  # its progress
                # A job's other processes wait here, and then find it built.
                filelock.FileLock(f"{builder.data_dir}.lock"),
            ):
                # The default format, and the copies on Google's servers, need TensorFlow.
                builder.download_and_prepare(
                    file_format="array_record",
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False),
                )
                builder.info.read_from_directory(builder.data_dir)
        return builder

    def __iter__(self) -> Iterator[list[str]]:
        """Yields each example's prompt, if pairs are read, and then its text."""
        builder, config = self._builder, self._config
        place, names = f"The TFDS dataset {config.tfds}", list(builder.info.features)
        paths = []  # a feature inside another is named as question.text
        for wanted in filter(None, [config.prompt_column, config.column]):
            outer, *inner = [wanted] if wanted in names else wanted.split(".")
            if (column := find_column(names, [outer])) is None:
                raise no_column(place, names, [wanted])
            paths.append([column, *inner])
        if not {each.value for each in builder.info.available_file_formats()} - {"tfrecord"}:
            raise InputError(
                f"{place} is stored as tfrecord, which only TensorFlow reads. "
                "Build it with file_format=array_record, in another folder."
            )
        with explained(f"Can't read the split {config.split!r} of {config.tfds}"):
            source = builder.as_data_source(config.split)
            numbers = range(len(source))
            for first in numbers[::_READ_AT_ONCE]:
                for example in source.__getitems__(list(numbers[first:][:_READ_AT_ONCE])):
                    yield [_text_at(path, example, place) for path in paths]


def _text_at(path: list[str], example: Any, place: str) -> str:
    for name in path:
        example = example.get(name) if isinstance(example, dict) else None
    if not isinstance(example, bytes):
        raise InputError(f"{place}: {'.'.join(path)!r} is not text.")
    check_length(place, len(text := example.decode()))
    return text
