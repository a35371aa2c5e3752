"""Reads what a compiled program will do off XLA's plan of it: memory, kernels and collectives."""

import re
from collections import Counter
from typing import NamedTuple

import jax

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_OPERATION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=\{?((?:(?:, )?%[^ ,}]+)+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_COLLECTIVES = "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"
_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "partition-id", "replica-id"),
}


class Plan(NamedTuple):
    """Figures for one device. A loop of unknown length counts once, and a branch at its largest."""

    kept_bytes: int  # arguments and results
    working_bytes: int
    kernels: int  # with copies, and calls of libraries
    host_waits: int  # on a GPU: the host reads a value to take a branch, or to end a loop
    collectives: dict[str, int]

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Plan":
        memory = compiled.memory_analysis()
        assert memory is not None
        kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
        counts = count_operations(compiled.as_text() or "")
        return cls(
            kept - memory.alias_size_in_bytes,
            memory.temp_size_in_bytes,
            counts["kernel"],
            counts["wait"],
            {name: counts[name] for name in _COLLECTIVES if counts[name]},
        )

    @property
    def listed_collectives(self) -> str:
        return ", ".join(f"{n:,} {name}" for name, n in self.collectives.items()) or "none"


def count_operations(hlo: str) -> Counter[str]:
    """Counts each "kernel", each "wait" and each kind of collective in an optimized module."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: lines.splitlines() for _, name, lines in found}

    def in_computation(name: str) -> Counter[str]:
        return sum(map(in_instruction, bodies[name.removeprefix("%")]), Counter())

    def in_instruction(line: str) -> Counter[str]:
        operation = _OPERATION.findall(line)[0].removesuffix("-start")
        if operation in _FREE or operation.endswith("-done"):
            return Counter()
        if operation not in ("while", "conditional", "call", "async"):
            return Counter([operation if operation in _COLLECTIVES else "kernel"])
        inside = [in_computation(x) for group in _CALLED.findall(line) for x in group.split(", ")]
        if operation == "conditional":
            return max(inside, key=Counter.total) + Counter(["wait"])
        if operation == "while" and (trips := _TRIPS.search(line)):
            body = in_computation(re.findall(r"body=(%[^ ,]+)", line)[0])  # no condition is run
            return Counter({name: count * int(trips[1]) for name, count in body.items()})
        return sum(inside, Counter(["wait"] * (operation == "while")))

    return in_computation(next(name for is_entry, name, _ in found if is_entry))
