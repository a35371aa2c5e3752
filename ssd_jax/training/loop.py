"""Runs or resumes training: steps, with logs, held-out scores and checkpoints between them."""

import functools
import logging
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from ssd_jax import parallel
from ssd_jax._caches import keep_compiled_programs
from ssd_jax._config import Config, check_config
from ssd_jax._errors import InputError
from ssd_jax._model import LanguageModel
from ssd_jax.data.dataset import Dataset, fingerprint, split_documents
from ssd_jax.data.sources import read_documents
from ssd_jax.data.tokenizer import Tokenizer, build_tokenizer
from ssd_jax.families.registry import FAMILIES
from ssd_jax.nn.weights import check_shapes
from ssd_jax.storage.run import RunDirectory
from ssd_jax.storage.stored import StoredModel, all_finite
from ssd_jax.training.metrics import Reporter
from ssd_jax.training.optimizer import learning_rate
from ssd_jax.training.start import read_start, shaped_like
from ssd_jax.training.state import TrainState, from_checkpoint, to_groups
from ssd_jax.training.step import Stepper, StepReport

log = logging.getLogger(__name__)


def fit(config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str]) -> LanguageModel:
    """Trains in `workdir`, going on from its latest checkpoint if it has one."""
    checked = check_config(config.to_dict() if isinstance(config, ConfigDict) else config)
    keep_compiled_programs()
    run = RunDirectory(Path(workdir).expanduser())
    documents = read_documents(checked.data)
    data_fingerprint = fingerprint(documents)
    step = max(run.checkpoints.steps(), default=0)
    checkpoint = run.checkpoints.open(step) if step else None
    # A resumed run needs nothing more from model.init_from, which may be gone by then.
    start = read_start(checked) if checked.model.init_from and not checkpoint else None
    earlier = checkpoint or start
    if earlier and checked.model.init_from:
        checked = shaped_like(checked, earlier.config)
    run.check_free_for(checked, data_fingerprint)
    training, held_out = split_documents(documents, checked.data.validation_fraction)

    tokenizer = earlier.tokenizer if earlier else build_tokenizer(checked.tokenizer, training)
    objective = FAMILIES[checked.model.family].objective(checked, tokenizer.vocab_size)
    stepper = Stepper(objective, checked)
    template = jax.eval_shape(stepper.init, {})
    if checkpoint:
        state = from_checkpoint(checkpoint, step, template)
        log.info("Found step %d of %d in %s.", step, checked.train.steps, run.folder)
    else:
        given = start.weights if start else {}
        check_shapes(template.weights | given, template.weights, checked.model.init_from)
        state = jax.jit(stepper.init)(given)

    if step < checked.train.steps:
        trainer = _Trainer(checked, run, tokenizer, stepper, training, held_out)
        with run.claimed(checked, data_fingerprint):
            state = trainer.train(parallel.replicate(state))
    return LanguageModel(StoredModel(checked, tokenizer, state.sampling_weights))


class _Trainer:
    def __init__(
        self,
        config: Config,
        run: RunDirectory,
        tokenizer: Tokenizer,
        stepper: Stepper,
        training: list[str],
        held_out: list[str],
    ) -> None:
        self.config, self.run, self.tokenizer = config, run, tokenizer
        train, layout = config.train, (tokenizer, config.model.max_length, config.data.pack)
        self.data = Dataset(training, *layout)
        self.take_step = parallel.train_step(stepper.compute_gradients, stepper.apply_gradients)
        self.held_out = None
        if held_out:
            rows = Dataset(held_out, *layout)
            self.held_out = rows.rows(np.arange(min(len(rows), train.eval_rows)))
            pieces = math.ceil(len(self.held_out.tokens) * train.accumulation / train.batch_size)
            self.score = parallel.sum_rows(stepper.held_out_totals, pieces)

    def train(self, state: TrainState) -> TrainState:
        train, first = self.config.train, int(state.step)
        log.info(
            f"Training {sum(x.size for x in state.weights.values()):,} weights "
            f"on {len(self.data.tokens):,} tokens in {len(self.data):,} rows, "
            f"with a vocabulary of {self.tokenizer.vocab_size:,}, on {parallel.describe()}."
        )
        reports: list[StepReport] = []  # since the last logged row
        tokens, clock = 0, time.perf_counter()
        make_batch = functools.partial(self.data.batch, train.seed, size=train.batch_size)
        batches = parallel.prefetch(make_batch, range(first, train.steps), train.accumulation)
        with Reporter(self.run, first, train.steps) as reporter:
            for step, (batch, on_devices) in enumerate(batches, start=first + 1):
                state, report = self.take_step(state, on_devices)
                reports.append(report)
                tokens += int(batch.lengths.sum())
                reporter.advance_when_ready(report.loss)

                logs, evaluates, saves = (
                    step % every == 0 or step == train.steps
                    for every in (train.log_every, train.eval_every, train.checkpoint_every)
                )
                if not (logs or evaluates or saves):
                    continue
                # The only wait for the devices, which until here may run behind the host.
                reports = jax.device_get(reports)
                for number, each in enumerate(reports, start=step - len(reports) + 1):
                    self._check_finite(each._asdict(), number)
                paused = time.perf_counter()
                if logs or evaluates:
                    row = self._summary(step, reports, tokens, paused - clock)
                    reporter.write(row | (self._evaluate(state, step) if evaluates else {}))
                    reports, tokens, clock = [], 0, paused
                if saves:
                    self._save(state, step)
                clock += time.perf_counter() - paused
        return state

    def _summary(
        self, step: int, reports: list[StepReport], tokens: int, seconds: float
    ) -> dict[str, Any]:
        loss, gradient_norm = np.array(reports, float).mean(axis=0).tolist()
        rate = learning_rate(self.config.optimizer, self.config.train.steps)(step - 1)
        return {
            "step": step,
            "loss": loss,
            "gradient_norm": gradient_norm,
            "learning_rate": float(rate),
            "steps_per_second": len(reports) / seconds,
            "tokens_per_second": tokens / seconds,
        }

    def _evaluate(self, state: TrainState, step: int) -> dict[str, Any]:
        row: dict[str, Any] = {}
        if self.held_out:
            totals = jax.device_get(self.score(state.sampling_weights, self.held_out))
            row = {
                f"held_out/{name}": float(x.sum / x.weight)
                for name, x in totals.items()
                if x.weight
            }
            self._check_finite(row, step)
        if self.config.train.eval_samples:
            self._check_finite(state.sampling_weights, step)
            model = LanguageModel(StoredModel(self.config, self.tokenizer, state.sampling_weights))
            samples = model.generate(num_samples=self.config.train.eval_samples)
            row["samples"] = [sample.text for sample in samples]
        return row

    def _save(self, state: TrainState, step: int) -> None:
        groups = to_groups(state)
        for arrays in groups.values():
            self._check_finite(arrays, step)
        self.run.checkpoints.save(step, self.config, self.tokenizer, groups)

    def _check_finite(self, values: Mapping[str, Any], step: int) -> None:
        if not all_finite(jax.device_get(values)):
            saved = self.run.checkpoints.steps()
            kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "No step was saved"
            raise InputError(
                f"The loss or the weights are not finite at step {step}, so training stopped. "
                f"{kept}. Try a lower optimizer.learning_rate, in a new work directory."
            )
