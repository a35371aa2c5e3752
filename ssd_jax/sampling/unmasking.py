"""Fills gaps with a masked model, which reads both sides of a gap and reveals a mask at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ssd_jax.config.sections import SampleConfig
from ssd_jax.families.family import Model
from ssd_jax.guidance.lexical.layout import TEXT, Layout
from ssd_jax.protocols import NO_TOKEN
from ssd_jax.sampling.gaps import Gap

_CONSIDERED = 128  # of a mask's tokens, which are the likeliest after any shift
_PLAIN_LEANING = 3.0
_LONGEST_GAP = 16
_BEFORE, _AFTER = 1, 2  # the tokens beside a change whose fit is read


Shift = Float[np.ndarray, " vocab"] | float


class Fill(NamedTuple):
    gap: int  # its index
    tokens: list[int]
    loss: float = 0.0  # in nats, of each token as it was revealed
    frames: tuple[list[int], ...] = ()  # after each step, with the best guess at each mask


def shift_of(leanings: Float[np.ndarray, "*any"], strength: float) -> Float[np.ndarray, "*any"]:
    """What to add to the logits, which is at most `strength` nats."""
    return strength * (leanings / _PLAIN_LEANING).clip(-1, 1)


class Unmasker:
    def __init__(
        self, model: Model, layout: Layout, settings: SampleConfig, rng: np.random.Generator
    ) -> None:
        reader = model.family.mask_reader(model)
        assert reader is not None
        self._read, self._settings, self._rng, self.calls = reader, settings, rng, 0
        self._allowed = np.asarray(layout.allowed)
        self._piece = model.tokenizer.piece
        self._ignored = [NO_TOKEN, *model.tokenizer.end_ids * model.family.fills_only(model)]
        self.longest = max(min(model.config.model.max_length // 2, _LONGEST_GAP), 1)

    def fills(
        self, gaps: Sequence[Gap], counts: Sequence[int], shifts: Sequence[Shift]
    ) -> list[Fill]:
        """Draws `counts` fills of each gap, which differ in the first token that is revealed."""
        fills = [Fill(n, [NO_TOKEN] * gap.length) for n, gap in enumerate(gaps)]
        while masked := [each for each in fills if NO_TOKEN in each.tokens]:
            fills = [each for each in fills if NO_TOKEN not in each.tokens]
            rows = [gaps[x.gap].before + x.tokens + gaps[x.gap].after for x in masked]
            masks = [np.flatnonzero(np.equal(each.tokens, NO_TOKEN)) for each in masked]
            starts = (len(gaps[each.gap].before) for each in masked)
            places = [(start + own).tolist() for start, own in zip(starts, masks, strict=True)]
            self.calls += len(rows)
            for fill, own, log_probs in zip(masked, masks, self._read(rows, places), strict=True):
                kinds = np.where(own == 0, gaps[fill.gap].opening, TEXT)
                log_probs = np.where(self._allowed[-1 - kinds], log_probs, -np.inf)
                count = 1 if fill.frames else counts[fill.gap]
                fills += self._revealed(fill, own, log_probs, count, shifts[fill.gap])
        return fills

    def _revealed(
        self,
        fill: Fill,
        masks: Int[np.ndarray, " masks"],
        log_probs: Float[np.ndarray, "masks vocab"],
        count: int,
        shift: Shift,
    ) -> list[Fill]:
        """Draws pairs of a mask and a token without replacement, by the Gumbel trick."""
        size = min(_CONSIDERED, log_probs.shape[1])
        tokens = np.argpartition(-(shifted := log_probs + shift), size - 1, axis=1)[:, :size]
        logits, own = (np.take_along_axis(x, tokens, axis=1) for x in (shifted, log_probs))
        scores, found = self._perturbed(logits), []
        for index in np.argsort(-scores, axis=None)[: min(count, np.isfinite(scores).sum())]:
            mask, rank = divmod(index, size)
            new, frame = np.array(fill.tokens), np.array(fill.tokens)
            frame[masks] = log_probs.argmax(axis=1)
            new[masks[mask]] = frame[masks[mask]] = tokens[mask, rank]
            frames = *fill.frames, frame.tolist()
            found.append(Fill(fill.gap, new.tolist(), fill.loss - own[mask, rank], frames))
        return found

    def _perturbed(self, logits: Float[np.ndarray, "masks n"]) -> Float[np.ndarray, "masks n"]:
        settings = self._settings
        if settings.projection == "greedy" or not settings.temperature:
            return logits
        relative = np.exp(logits - logits.max(axis=1, keepdims=True))
        probs = np.where(relative >= settings.min_p, relative, 0) ** (1 / settings.temperature)
        above = (probs[:, None] * (probs[:, None] > probs[..., None])).sum(axis=2)
        is_kept = (probs > 0) & (above <= settings.top_p * probs.sum(axis=1, keepdims=True))
        noise = self._rng.gumbel(size=logits.shape)
        return np.where(is_kept, logits / settings.temperature + noise, -np.inf)

    def neighbours(self, row: Sequence[int], start: int, stop: int) -> list[int]:
        """The places beside row[start:stop] whose tokens tell how well it fits."""
        places = *range(max(start - _BEFORE, 1), start), *range(stop, min(stop + _AFTER, len(row)))
        return [place for place in places if row[place] not in self._ignored]

    def pseudo_losses(
        self, rows: Sequence[list[int]], places: Sequence[Sequence[int]]
    ) -> list[Float[np.ndarray, " _places"]]:
        """The loss of the token at each place, given all of its row but the rest of its word.

        That rest would give the token away (Kauf and Ivanova, arXiv 2305.10588).
        """
        masked, wanted, tokens = [], [], []
        for row, own in zip(rows, places, strict=True):
            for place in own:
                stop = place + 1
                while stop < len(row) and self._piece(row[stop])[:1].isalpha():
                    stop += 1
                masked.append(row[:place] + [NO_TOKEN] * (stop - place) + row[stop:])
                wanted.append([place])
                tokens.append(row[place])
        self.calls += len(masked)
        found = self._read(masked, wanted) if masked else []
        losses = [-log_probs[0, token] for log_probs, token in zip(found, tokens, strict=True)]
        return np.split(np.array(losses, float), np.cumsum(list(map(len, places))))[:-1]
