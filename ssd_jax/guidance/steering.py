"""All that steers a batch, as a family's sampling step meets it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from ssd_jax.families.base import Context
from ssd_jax.guidance.constraint import Constraint, Project
from ssd_jax.guidance.guide import Push


class Steering(NamedTuple):
    pushes: tuple[Push, ...] = ()
    constraint: Constraint | None = None


class Brief(NamedTuple):
    """The steering for one block. The default steers nothing."""

    steering: Steering = Steering()
    targets: tuple[Any, ...] = ()  # for each push, its rows' targets
    block: Any = None  # how many blocks came before
    states: Any = None  # each row's, in the constraint

    def guide(
        self,
        logits: Float[Array, "batch block vocab"],
        context: Context,
        time: Float[Array, ""],
        index: Int[Array, ""],
    ) -> Float[Array, "batch block vocab"]:
        pairs = zip(self.steering.pushes, self.targets, strict=True)
        return sum((push.shift(logits, context, time, index, aim) for push, aim in pairs), logits)

    def guided_steps(self) -> Int[Array, ""]:
        """How many steps there are up to the last guided one."""
        ends = [len(push.active) - push.active[::-1].argmax() for push in self.steering.pushes]
        return jnp.array([0, *ends]).max()

    def project(
        self,
        project: Project,
        logits: Float[Array, "batch block vocab"],
        keys: Key[Array, "batch block"],
    ) -> tuple[
        Float[Array, "batch block vocab"],
        Bool[Array, "batch block vocab"],
        Int[Array, "batch block"],
    ]:
        """The logits given the constraint, and `project`'s two results at each position."""
        if self.steering.constraint is None:
            return logits, *jax.vmap(jax.vmap(project))(logits, keys)
        project_row = functools.partial(self.steering.constraint.project, project, self.block)
        return jax.vmap(project_row)(self.states, logits, keys)

    def states_after(self, tokens: Int[Array, "batch block"]) -> Int[Array, " batch"]:
        if self.steering.constraint is None:
            return self.states
        advance_row = functools.partial(self.steering.constraint.advance, self.block)
        return jax.vmap(advance_row)(self.states, tokens)


UNSTEERED = Brief()
