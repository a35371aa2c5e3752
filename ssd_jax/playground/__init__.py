"""A web page on which to watch, steer, constrain and edit text. It needs the `playground` extra."""

import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ssd_jax.config.rules import between, check_value
from ssd_jax.utils.errors import InputError

if TYPE_CHECKING:
    from ssd_jax.playground.server import Playground

__all__ = ["launch"]

_Name = str | os.PathLike[str]


def launch(
    models: _Name | Sequence[_Name] = (),
    classifiers: _Name | Sequence[_Name] = (),
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
) -> "Playground":
    """Starts the page in the background. A notebook shows it below the cell.

    Args:
        models: The names, as `load` takes them, of the only models that the page can use.
            By default they are the bundled ones.
        classifiers: Likewise, as `Classifier` takes them. The default is a sentiment classifier,
            which is downloaded when it is first used.
        host: The address to listen on. The page has no login.
        port: By default, the first free one from 7860.

    Returns:
        An object with the page's `url`, and a `close()` that stops it.
    """
    if port is not None:
        check_value("port", port, int, between(1, 65535))
    if not importlib.util.find_spec("gradio"):
        raise InputError('The playground needs Gradio. In the clone: pip install ".[playground]"')
    from ssd_jax.playground.catalog import Catalog
    from ssd_jax.playground.server import Playground

    return Playground(Catalog(_names(models), _names(classifiers)), host, port)


def _names(given: _Name | Sequence[_Name]) -> list[str]:
    return [os.fspath(x) for x in ([given] if isinstance(given, str | os.PathLike) else given)]
