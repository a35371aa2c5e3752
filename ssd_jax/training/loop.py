"""The training loop: steps, with logs, held-out scores and checkpoints between them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssd_jax import parallel
from ssd_jax.config.sections import Config
from ssd_jax.data.dataset import TrainingData
from ssd_jax.data.rows import Batch
from ssd_jax.data.tokenizer import Tokenizer
from ssd_jax.evaluation import references
from ssd_jax.families.family import Model
from ssd_jax.families.registry import family_of, open_model
from ssd_jax.protocols import WeightedSum
from ssd_jax.sampling.pipeline import samples_of
from ssd_jax.sampling.plan import make_plan
from ssd_jax.storage.checkpoints import Saver
from ssd_jax.storage.merits import Scores
from ssd_jax.storage.run import RunDirectory
from ssd_jax.storage.stored import StoredModel, all_finite
from ssd_jax.training.budget import TimeBudget
from ssd_jax.training.callbacks import Callback, run_callbacks
from ssd_jax.training.metrics import Reporter, minutes_spent
from ssd_jax.training.optimizer import by_steps, learning_rate
from ssd_jax.training.programs import TrainingPrograms
from ssd_jax.training.signals import StopRequest
from ssd_jax.training.state import TrainState, to_groups
from ssd_jax.training.step import StepReport
from ssd_jax.utils.errors import InputError
from ssd_jax.utils.timing import clock_without_compiling

log = logging.getLogger(__name__)


def stored_model(
    config: Config, tokenizer: Tokenizer, run: RunDirectory, state: TrainState
) -> StoredModel:
    """Copies the weights that sampling uses to the host, with the config and tokenizer."""
    weights = parallel.to_host(state.sampling_weights)
    return StoredModel(config, tokenizer, weights, home=str(run.folder))


def _means(prefix: str, sums: Mapping[str, WeightedSum]) -> dict[str, float]:
    return {f"{prefix}/{name}": float(x.sum / x.weight) for name, x in sums.items() if x.weight}


def _texts(model: Model, prompts: Sequence[str], num_samples: int = 1) -> list[str]:
    plan = make_plan(model, prompts, num_samples=num_samples)
    return [sample.text for sample in samples_of(plan)]


class Trainer:
    """Runs the steps of one run, and writes its metrics and checkpoints."""

    def __init__(
        self, config: Config, run: RunDirectory, data: TrainingData, programs: TrainingPrograms
    ) -> None:
        self.config, self.run, self.layout = config, run, programs.layout
        self.tokenizer, self.data = data.tokenizer, data.training
        self.take_step, self.score = programs.take_step, programs.held_out_sums
        self._is_trained = functools.partial(family_of(config).is_trained, config)
        self.saver = Saver(run.checkpoints, config, self.tokenizer)
        self.references, self.held_out = data.references, None
        self._held_out_count = min(len(data.held_out or ()), config.train.eval_rows)
        if data.held_out:
            self.held_out = data.held_out.rows(np.arange(self._held_out_count))

    def train(
        self,
        state: TrainState,
        first: int,
        callbacks: Sequence[Callback],
        wrap: Callable[[StoredModel], Any],
    ) -> TrainState:
        """Trains from step `first` to the last, or until time, a callback or a signal stops it."""
        train, budget = self.config.train, TimeBudget(self.config, minutes_spent(self.run, first))
        if budget.is_spent:
            log.info(f"Its {train.minutes:g} minutes are spent. To go on, raise train.minutes.")
            return state
        trained = sum(x.size for name, x in state.weights.items() if self._is_trained(name))
        frozen = sum(x.size for x in state.weights.values()) - trained
        log.info(
            f"Training {trained:,} weights{f', beside {frozen:,} frozen ones,' * bool(frozen)} "
            f"on {len(self.data.tokens):,} tokens in {len(self.data):,} rows, "
            f"with a vocabulary of {self.tokenizer.vocab_size:,}, on {parallel.describe()}."
        )
        reports: list[StepReport] = []  # since the last logged row
        token_counts: dict[int, int] = {}

        def make_rows(step: int, part: slice) -> Batch:
            indices = self.data.draw(train.seed, step - 1, train.batch_size)
            token_counts[step] = self.data.token_count(indices)
            return self.data.rows(indices, part, (train.seed, step))

        with contextlib.ExitStack() as held:
            signals = held.enter_context(StopRequest())
            held.callback(self.saver.wait)
            release_memory = held.enter_context(parallel.keeping_freed_memory())
            clock = held.enter_context(clock_without_compiling())
            reporter = held.enter_context(Reporter(self.run, first, train, clock))
            steps, began = range(first + 1, train.steps + 1), clock()
            for step, rows in zip(steps, self.layout.prefetch(make_rows, steps), strict=True):
                was_signalled = signals.ask()
                share = budget.rate_share(step - 1)
                if train.minutes:
                    state = state._replace(rate_share=self.layout.place(jnp.float32(share)))
                state, report = self.take_step(state, rows)
                # One queued step keeps the devices busy. More would delay a save on SIGTERM.
                jax.block_until_ready([each.loss for each in reports[-1:]])
                reports.append(report)
                reporter.show(step, budget.spent)

                is_last = step == train.steps or budget.is_spent
                exits = was_signalled() and not is_last
                logs, evaluates, saves = (
                    step % every == 0 or is_last
                    for every in (train.log_every, train.eval_every, train.checkpoint_every)
                )
                if not (logs or evaluates or saves or exits):
                    continue
                reports = jax.device_get(reports)  # the only time that the devices stand idle
                since = range(step - len(reports) + 1, step + 1)
                for number, each in zip(since, reports, strict=True):
                    self._check_finite({"report": np.array(jax.tree.leaves(each))}, number)
                self.run.check_still_claimed()
                self.saver.check()

                paused, stops = clock(), False
                release_memory()  # what follows needs other sizes, and a heap can fragment
                scores = self._scores(state, step) if evaluates or saves else {}
                if logs or evaluates or train.minutes:  # a checkpoint's row records its time
                    tokens = sum(map(token_counts.pop, since))
                    row = self._summary(step, reports, tokens, paused - began, share)
                    row |= {"minutes": budget.spent} if train.minutes else {}
                    row |= scores if evaluates else {}
                    try:
                        stops = self._look_at(state, row, evaluates, callbacks, wrap)
                    finally:
                        reporter.write(row)
                    reports, began = [], paused
                if saves or stops or exits:
                    self._save(state, step, scores)
                if stops or exits:
                    self.saver.wait()
                    log.info(f"Saved step {step}. The same command goes on from there.")
                    return signals.exit() if exits else state
                if is_last:
                    break
                began += clock() - paused
        return state

    def _stored_model(self, state: TrainState) -> StoredModel:
        return stored_model(self.config, self.tokenizer, self.run, state)

    def _look_at(
        self,
        state: TrainState,
        row: dict[str, Any],
        evaluates: bool,
        callbacks: Sequence[Callback],
        wrap: Callable[[StoredModel], Any],
    ) -> bool:
        """Adds samples and the callbacks' metrics to `row`, and returns whether to stop.

        Both may run users' code. If either fails, the step is saved before the error is raised.
        """
        if not (evaluates or callbacks):
            return False
        stops, failure = False, None
        try:
            row |= self._samples(state, row["step"]) if evaluates else {}
            stops = run_callbacks(callbacks, row, lambda: wrap(self._stored_model(state)))
        except Exception as error:
            failure = error
        outcomes = parallel.from_each_process([stops, failure is not None])
        if any(failed for _, failed in outcomes):
            self._save(state, row["step"], row)
            raise failure or InputError("Sampling or a callback failed in another process.")
        return any(stopped for stopped, _ in outcomes)

    def _summary(
        self, step: int, reports: list[StepReport], tokens: int, seconds: float, rate_share: float
    ) -> dict[str, Any]:
        """A row of metrics: the means and the speed over the steps since the last row."""
        mean = jax.tree.map(lambda *values: float(np.mean(values, dtype=float)), *reports)
        rate = learning_rate(by_steps(self.config), self.config.train.steps)(step - 1)
        return {
            "step": step,
            "loss": mean.loss,
            **_means("train", mean.figures),
            "gradient_norm": mean.gradient_norm,
            "learning_rate": float(rate) * rate_share,
            "steps_per_second": len(reports) / seconds,
            "tokens_per_second": tokens / seconds,
        }

    def _scores(self, state: TrainState, step: int) -> dict[str, Any]:
        """The objective's figures on the held-out rows, and any score against their references."""
        sums = self.score(state.sampling_weights, self.held_out) if self.held_out else {}
        self._check_finite(row := _means("held_out", sums), step)
        if (name := self.config.train.best_by) != "loss":
            prompts = list(self.references)[: self.config.train.eval_prompts]
            answers = _texts(self._model(state, step), prompts)
            gold = [self.references[prompt] for prompt in prompts]
            row[f"held_out/{name}"] = references.corpus_score(name, answers, gold)
        return row

    def _model(self, state: TrainState, step: int) -> Model:
        stored = self._stored_model(state)
        self._check_finite(stored.weights, step)
        return open_model(stored, "The run")

    def _samples(self, state: TrainState, step: int) -> dict[str, Any]:
        """Draws an evaluation's samples, and logs the family's warnings about the run."""
        model = functools.cache(functools.partial(self._model, state, step))
        family, count, texts = family_of(self.config), self.config.train.eval_samples, []
        if prompts := list(self.references)[:count]:
            texts = _texts(model(), prompts)
        elif count and family.writes_text:
            texts = _texts(model(), [""], count)
        if self.layout.is_sharded and not texts:  # a diagnosis may need all the weights too
            return {}
        for warning in family.diagnose(model, texts):
            log.warning("Step %d: %s", step, warning)
        if prompts:
            texts = [f"{prompt} → {text}" for prompt, text in zip(prompts, texts, strict=True)]
        return {"samples": texts} if texts else {}

    def _save(self, state: TrainState, step: int, scores: Mapping[str, Any]) -> None:
        # One copy of a replicated array is saved. Orbax would mix copies that may differ by a bit.
        groups = jax.tree.map(
            lambda x: jax.device_get(x) if x.is_fully_replicated else x, to_groups(state)
        )
        self.saver.wait()  # so that a process can fail below without waiting for the others
        with parallel.failing_together():
            for arrays in groups.values():
                self._check_finite(arrays, step)
        train, loss = self.config.train, scores.get("held_out/loss")
        if train.best_by == "loss":
            recorded = Scores(loss, None, self._held_out_count)
        else:
            count = min(len(self.references), train.eval_prompts)
            recorded = Scores(loss, scores.get(f"held_out/{train.best_by}"), count)
        self.saver.save(step, groups, recorded)

    def _check_finite(self, values: Mapping[str, Any], step: int) -> None:
        if not all_finite(values):
            self.saver.wait()
            saved = self.run.checkpoints.steps()
            kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "No step was saved"
            raise InputError(
                f"The loss or the weights are not finite at step {step}, so training stopped. "
                f"{kept}. Try a lower optimizer.learning_rate, in a new work directory."
            )
