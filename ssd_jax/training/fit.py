"""Starts or resumes a run: finds its weights and its data, and hands them to the loop."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ssd_jax import parallel
from ssd_jax.config.rules import updated
from ssd_jax.config.sections import Config, SampleConfig, with_default_heads
from ssd_jax.data.dataset import TrainingData
from ssd_jax.evaluation import references
from ssd_jax.families.family import Model
from ssd_jax.families.registry import (
    check_training_config,
    family_of,
    names_extensions,
    network_template,
)
from ssd_jax.nn.weights import Weights, check_shapes
from ssd_jax.sampling.pipeline import check_can_sample
from ssd_jax.sampling.plan import check_settings, settings_with
from ssd_jax.storage.checkpoints import Damaged, Groups
from ssd_jax.storage.run import RunDirectory
from ssd_jax.storage.stored import StoredModel
from ssd_jax.training.callbacks import Callback, check_callbacks
from ssd_jax.training.loop import Trainer, stored_model
from ssd_jax.training.programs import training_programs
from ssd_jax.training.state import from_groups
from ssd_jax.utils.caches import keep_compiled_programs
from ssd_jax.utils.errors import InputError, located

log = logging.getLogger(__name__)


class _Saved(NamedTuple):
    """The checkpoint to resume from. A step of 0 means that there is none."""

    step: int = 0
    model: StoredModel | None = None
    groups: Groups = {}


def train(
    values: Mapping[str, Any],
    workdir: str | os.PathLike[str],
    callbacks: Sequence[Callback] = (),
    wrap: Callable[[StoredModel], Any] = lambda stored: stored,
) -> Callable[[], Any]:
    """Does the work of `ssd_jax.fit`. `wrap` makes the object that users get from the weights.

    It returns a function that gives the trained model, since that gathers any sharded weights.
    """
    run = RunDirectory(workdir)
    run.require_extensions(values)
    config = check_training_config(values)
    check_callbacks(callbacks)
    if config.train.minutes and not parallel.is_alone():
        raise InputError(
            "train.minutes is for a single process. Set it to 0, and give train.steps."
        )
    if config.train.best_by != "loss":
        references.corpus_score(config.train.best_by, ["a"], [["a"]])  # its library may be missing
    keep_compiled_programs()
    with contextlib.ExitStack() as held:
        with parallel.failing_together():
            run.check_is_free()
            if parallel.is_first():
                held.enter_context(run.claimed())
        saved = _latest_sound(run, parallel.DeviceLayout.of(config.train))
        with parallel.failing_together():
            if run.record.exists():
                config = _with_own_defaults(config, values, run.read_record().config)
            config, data, given = _inputs(config, values.get("sample", {}), run, saved)
        _check_all_see_the_same(config, data)

        programs = training_programs(config, data.tokenizer.vocab_size)
        layout, template, step = programs.layout, programs.state_shapes, saved.step
        if step:
            state = layout.place(from_groups(saved.groups, step, template, str(run.folder)))
            log.info("Found step %d of %d in %s.", step, config.train.steps, run.folder)
        else:
            check_shapes(template.weights | given, template.weights, config.model.init_from)
            state = programs.init(given)
        del saved, given  # the host's copy of the weights

        _record(run, config, data, step)
        if step < config.train.steps:
            state = Trainer(config, run, data, programs).train(state, step, callbacks, wrap)
    return lambda: wrap(stored_model(config, data.tokenizer, run, state))


def _with_own_defaults(config: Config, values: Mapping[str, Any], recorded: Config) -> Config:
    """A resumed run keeps the settings whose defaults may have been others when it began."""
    config = updated(config, {"data": {"reader_version": recorded.data.reader_version}})
    if config.optimizer.name == "muon" and not config.optimizer.muon_panel:
        config = updated(config, {"optimizer": {"muon_panel": recorded.optimizer.muon_panel}})
    return with_default_heads(config, values, recorded.diffusion)


def check_sample_section(config: Config) -> None:
    """Refuses sampling settings that would otherwise fail only at the first evaluation."""
    with located("In the config's sample section"):
        check_settings(family_of(config), config, config.sample)


def _latest_sound(run: RunDirectory, layout: parallel.DeviceLayout) -> _Saved:
    """The latest checkpoint that isn't damaged. All processes find the same one."""
    with parallel.failing_together():
        run.checkpoints.check_none_is_hidden()
        steps = run.checkpoints.steps()
    _check_same({"configs": layout.is_sharded, "checkpoints": steps[-1:]})
    errors = []
    for step in reversed(parallel.from_each_process(steps)[0]):
        try:
            with _damaged_together():
                checkpoint = run.checkpoint(str(step))
                shardings = layout.shardings if layout.is_sharded else None
                groups = {name: checkpoint.load(name, shardings) for name in checkpoint.checksums}
            for name, arrays in groups.items():
                with _damaged_together():
                    checkpoint.check(name, arrays)
        except Damaged as error:
            errors.append(str(error))  # and not the error, whose frames hold the arrays
            groups = {}
            continue
        for each in errors:
            log.warning("%s", each.partition(" Move it")[0])
        model = StoredModel(checkpoint.config, checkpoint.tokenizer, groups["weights"])
        return _Saved(step, model, groups)
    if errors:  # starting afresh would hide the loss of the run
        raise Damaged(errors[0])
    return _Saved()


@contextlib.contextmanager
def _damaged_together() -> Iterator[None]:
    """Damage that one process finds in its shards makes all of them pass over the checkpoint."""
    found = None
    with parallel.failing_together():
        try:
            yield
        except Damaged as error:
            found = str(error)
    for message in filter(None, parallel.from_each_process(found)):
        raise Damaged(message)


def _inputs(
    config: Config, chosen_settings: Mapping[str, Any], run: RunDirectory, saved: _Saved
) -> tuple[Config, TrainingData, Weights]:
    """Returns the config, completed from any earlier model, the data and pretrained weights."""
    family = family_of(config)
    config, weights, read_data, inherited = family.start(config, saved.model)
    if inherited:
        config = _with_inherited(config, settings_with(inherited, chosen_settings))
    check_sample_section(config)
    run.check_same_config(config, saved.step)
    data = read_data()
    run.check_same_text(data.fingerprint)
    if family.writes_text:
        template = network_template(config, data.tokenizer.vocab_size)
        with located("Sampling with the config's sample section"):
            check_can_sample(
                Model(family, config, data.tokenizer, template), names_extensions(config)
            )
    return config, data, weights


def _with_inherited(config: Config, sample: SampleConfig) -> Config:
    """Takes a pretrained model's sampling settings, unless they don't fit this config."""
    taken = [f"{k}={x}" for k, x in vars(sample).items() if x != getattr(config.sample, k)]
    if not taken:
        return config
    try:
        check_settings(family_of(config), config, sample)
    except InputError as error:
        log.warning("The sampling settings of %s are not used: %s", config.model.init_from, error)
        return config
    log.info("Sampling settings from %s: %s.", config.model.init_from, ", ".join(taken))
    return dataclasses.replace(config, sample=sample)


def _check_all_see_the_same(config: Config, data: TrainingData) -> None:
    """Refuses a job whose processes have different configs or data."""
    values = dataclasses.asdict(config)
    seen = {
        "configs": {name: section for name, section in values.items() if name != "data"},
        "text": [
            data.fingerprint,
            data.held_out_bound,
            config.data.pack,
            config.data.prompt_dropout,
        ],
        "tokenizers": data.tokenizer.digest,
    }
    _check_same(seen)


def _check_same(seen: Mapping[str, Any]) -> None:
    for index, theirs in enumerate(everyones := parallel.from_each_process(seen)):
        for name in (name for name in seen if theirs[name] != everyones[0][name]):
            raise InputError(
                f"Processes 0 and {index} see different {name}. Each needs the same command, "
                "the same data, and a work directory that they all share."
            )


def _record(run: RunDirectory, config: Config, data: TrainingData, step: int) -> None:
    """Writes run.json, unless the run is finished and its config is as it was."""
    with parallel.failing_together():
        is_recorded = run.record.exists() and run.read_record().config == config
        if parallel.is_first() and (step < config.train.steps or not is_recorded):
            for later in (each for each in run.checkpoints.numbered() if each > step):
                moved = run.checkpoints.set_aside(later)
                log.warning("Moved the checkpoint of step %d to %s.", later, moved)
            run.write_record(config, data.fingerprint)
    with parallel.failing_together():
        if not run.appears():
            raise InputError(f"The hosts don't share {run.folder}. Use a shared disk, or gs://.")
