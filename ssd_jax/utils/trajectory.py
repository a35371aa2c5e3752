"""The steps by which a sample was denoised, and a picture of them."""

import dataclasses
import html
import itertools
from collections.abc import Iterator

import numpy as np
from rich.cells import cell_len

from ssd_jax.utils.text import printable

_MOST_ROWS = 12  # of a block's picture
_LETTER, _ROW, _MARGIN = 8, 20, 9  # in pixels, pixels and letters
_FINAL, _PASSING = "#c9e7d0", "#eeeeee"


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """A sample's tokens after each denoising step. A notebook shows it as a picture.

    Attributes:
        blocks: `blocks[b][s]` is the list of token ids of block b after step s. In verified
            sampling, a block is a network call: its draft, if any, and then the tokens it wrote.
    """

    blocks: list[list[list[int]]]
    _pieces: dict[int, str] = dataclasses.field(repr=False)

    def svg(self) -> str:
        """Returns an SVG picture with a row for each of up to 12 steps of each block.

        A token is green where it equals the block's final token at that position.
        """
        shapes: list[str] = []
        width = top = 0
        for steps in self.blocks:
            shown = np.unique(np.linspace(0, len(steps) - 1, _MOST_ROWS).round().astype(int))
            words = [[self._word(token) for token in steps[step]] for step in shown]
            columns = itertools.zip_longest(*words, fillvalue="")
            sizes = [max(map(cell_len, column)) + 1 for column in columns]
            for step, row in zip(shown, words, strict=True):
                is_final = [steps[-1][n : n + 1] == [x] for n, x in enumerate(steps[step])]
                shapes += _row(f"step {step + 1}", row, sizes, is_final, top)
                top += _ROW
            width, top = max(width, _LETTER * (_MARGIN + sum(sizes))), top + _ROW // 2
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" '
            'font-family="monospace" font-size="13" fill="#111111">'
            f'<rect width="{width}" height="{top}" fill="white"/>{"".join(shapes)}</svg>'
        )

    def _word(self, token: int) -> str:
        return printable(self._pieces[token]).strip()

    def _repr_svg_(self) -> str:
        return self.svg()


def _row(
    label: str, words: list[str], sizes: list[int], is_final: list[bool], top: int
) -> Iterator[str]:
    line, left = top + _ROW - 6, _MARGIN * _LETTER
    yield f'<text x="0" y="{line}" fill="#666666">{label}</text>'
    for word, size, final in zip(words, sizes[: len(words)], is_final, strict=True):
        yield (
            f'<rect x="{left}" y="{top}" width="{size * _LETTER - 2}" height="{_ROW - 2}" '
            f'fill="{_FINAL if final else _PASSING}"/>'
            f'<text x="{left + 3}" y="{line}">{html.escape(word)}</text>'
        )
        left += size * _LETTER
