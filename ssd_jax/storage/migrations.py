"""Brings the records that earlier releases stored up to today's format."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ssd_jax.data.conventions import Conventions


def with_reader_version(run: Mapping[str, Any]) -> Mapping[str, Any]:
    """A run from before version 3 goes on reading and splitting its text as it began to."""
    data = {"reader_version": 1, **run["config"]["data"]}
    return {**run, "config": {**run["config"], "data": data}}


def with_chosen_drafts(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Before `fast` was a setting, a draft's default length was 7. It changes no text."""
    sample = config.get("sample", {})
    if "fast" in sample or sample.get("draft_length") != 7:
        return config
    return {**config, "sample": {**sample, "draft_length": 0}}


def with_todays_names(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Before version 4, a checkpoint nests Muon's state beside that of an idle AdamW."""
    muon = "inner_states.muon.inner_state."
    return {k.replace(2 * muon, muon): x for k, x in arrays.items() if "states.adam." not in k}


def with_conventions(record: Mapping[str, Any], definition: str) -> Mapping[str, Any]:
    """Exports before version 3, and checkpoints before 4, record only the start and end tokens."""
    if "conventions" in record:
        return record
    start, end, model = record["start_id"], record["end_id"], record["config"]["model"]
    conventions = Conventions(start="separator" if start == end else "document", trimming="all")
    is_trained_here = (start, end) == (0, 1) and not json.loads(definition).get("post_processor")
    is_gpt2 = (model.get("norm"), model.get("positions")) == ("pre", "learned")
    if not is_trained_here and (is_gpt2 or model.get("norm_kind") == "rms"):
        conventions = dataclasses.replace(conventions, trimming="none", reads_markers=True)
    return {**record, "conventions": dataclasses.asdict(conventions)}
