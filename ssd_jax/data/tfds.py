"""Reads texts from TensorFlow Datasets, without needing TensorFlow."""

import contextlib
import functools
import importlib.util
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ssd_jax.config.sections import DataConfig
from ssd_jax.data.columns import joined, prompt_columns
from ssd_jax.data.objects import Rows, as_text, parquet_rows
from ssd_jax.data.text_files import find_column, no_column
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.files import user_path

log = logging.getLogger(__name__)

_HUB = "huggingface:"
_READ_AT_ONCE = 256
_BUILD_AGAIN = "To have it built again, give its name, and set TFDS_DATA_DIR to another folder."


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
                _writing_whole_parquet(tfds.core.file_adapters),
            ):
                # The default format, and the copies on Google's servers, need TensorFlow.
                builder.download_and_prepare(
                    file_format="array_record" if _has_array_record() else "parquet",
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False),
                )
                builder.info.read_from_directory(builder.data_dir)
        return builder

    def __iter__(self) -> Iterator[list[str]]:
        """Yields each example's prompt, if pairs are read, and then its text."""
        builder, config = self._builder, self._config
        place, names = f"The TFDS dataset {config.tfds}", list(builder.info.features)
        paths = []  # a feature inside another is named as question.text
        prompts = prompt_columns(config.prompt_column, names) if config.prompt_column else []
        for wanted in [*prompts, config.column]:
            outer, *inner = [wanted] if wanted in names else wanted.split(".")
            if (column := find_column(names, [outer])) is None:
                raise no_column(place, names, [wanted])
            paths.append([column, *inner])
        with explained(f"Can't read the split {config.split!r} of {config.tfds}"):
            for example in self._examples(place):
                *parts, text = (_text_at(path, example, place, bool(prompts)) for path in paths)
                yield [joined(parts), text] if parts else [text]

    def _examples(self, place: str) -> Iterator[Any]:
        info, split = self._builder.info, self._config.split
        formats = {each.value for each in info.available_file_formats()}
        if "array_record" in formats and _has_array_record():
            source = self._builder.as_data_source(split, file_format="array_record")
            numbers = range(len(source))
            for first in numbers[::_READ_AT_ONCE]:
                yield from source.__getitems__(list(numbers[first:][:_READ_AT_ONCE]))
        elif "parquet" in formats:
            # TFDS's own reader loads every file whole, and ignores a slice such as train[:90%].
            info.set_file_format("parquet", override=True, override_if_initialized=True)
            for part in self._parts(split):
                for _, row in self._parquet_rows(part):
                    yield info.features.deserialize_example_np(row["data"])
        else:
            raise InputError(
                f"{place} is stored as {' and '.join(sorted(formats)) or 'tfrecord'}, whose "
                f"library is not installed. {_BUILD_AGAIN}"
            )

    def _parquet_rows(self, part: Any) -> Rows:
        from pyarrow import parquet

        rows = parquet_rows(Path(part.filename))
        if self._config.reader_version == 1:
            return rows
        if (count := parquet.read_metadata(part.filename).num_rows) != part.examples_in_shard:
            raise InputError(
                f"{part.filename} has {count:,} of its {part.examples_in_shard:,} examples, "
                f"as TFDS itself drops some when it writes Parquet. {_BUILD_AGAIN}"
            )
        return itertools.islice(rows, part.skip, part.skip + part.take)

    def _parts(self, split: str) -> list[Any]:
        """Each file of a split, with how many of its rows to skip and to take."""
        with explained(f"Can't read the split {split!r} of {self._config.tfds}"):
            return self._builder.info.splits[split].file_instructions

    def check_splits_are_apart(self) -> None:
        config = self._config
        both = itertools.product(self._parts(config.split), self._parts(config.validation_split))
        if any(a.filename == b.filename and -b.take < b.skip - a.skip < a.take for a, b in both):
            message = (
                f"data.validation_split={config.validation_split} overlaps data.split="
                f"{config.split}, so it is trained on. Give parts such as train[:99%] and "
                "train[99%:] to a new run."
            )
            if config.reader_version != 1:
                raise InputError(message)
            log.warning(message)


@contextlib.contextmanager
def _writing_whole_parquet(adapters: Any) -> Iterator[None]:
    """TFDS 4.9's own Parquet writer drops most of a shard's examples after the first hundred."""
    import pyarrow
    from pyarrow import parquet

    table, kind = adapters.ADAPTER_FOR_FORMAT, adapters.FileFormat.PARQUET
    theirs, schema = table[kind], pyarrow.schema([("data", pyarrow.binary())])

    def write_examples(path: Any, iterator: Iterable[tuple[Any, bytes]]) -> None:
        examples = (example for _, example in iterator)
        with parquet.ParquetWriter(path, schema) as writer:
            while batch := list(itertools.islice(examples, _READ_AT_ONCE)):
                writer.write_table(pyarrow.table([batch], schema=schema))

    table[kind] = type("Parquet", (theirs,), {"write_examples": staticmethod(write_examples)})
    try:
        yield
    finally:
        table[kind] = theirs


def _has_array_record() -> bool:
    """TFDS installs that library only on Linux."""
    return importlib.util.find_spec("array_record") is not None


def _text_at(path: list[str], example: Any, place: str, numbers: bool) -> str:
    for name in path:
        example = example.get(name) if isinstance(example, dict) else None
    if numbers and isinstance(example, int | float | np.number):
        return str(example)
    if not isinstance(example, bytes):
        raise InputError(f"{place}: {'.'.join(path)!r} is not text.")
    return as_text(example.decode(), path[-1], place)
