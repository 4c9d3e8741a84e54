"""Answer what the page can ask about a run, for the server and for the export."""

from collections.abc import Callable, Mapping
from typing import Any

from rollwright.runs import advice
from rollwright.runs.jsonl import read_rows
from rollwright.viewer import groups
from rollwright.viewer.ledger import find_place, recent_fates
from rollwright.viewer.run import KINDS, Run
from rollwright.viewer.timeline import timeline

Query = Mapping[str, str]


class BadQuery(Exception):
    """A request has an argument that cannot be used."""


def status(run: Run) -> dict[str, Any]:
    stamp = run.stamp()  # first, so that what is written meanwhile is not taken as seen
    config, step = run.record().get("config") or {}, run.last_step()
    recent = list(read_rows(run.file("metrics.jsonl"), from_step=step - advice.WINDOW + 1))
    warnings = advice.advise(recent, config) if config else {}
    model = str((config.get("model") or {}).get("name") or "")
    batches = config.get("batches") or {}
    mode = "sample-only" if batches.get("sample_only") else None
    return {
        "name": run.name,
        "model": model.rpartition("/")[2],
        "mode": "replay" if batches.get("replay") else mode,
        "step": step,
        "steps": config.get("steps"),
        "training": run.is_training(),
        "rollouts_every": (config.get("log") or {}).get("rollouts_every"),
        "warnings": [{"topic": topic, "text": text} for topic, text in warnings.items()],
        "latest": recent[-1] if recent else {},
        "stamp": stamp,
    }


def number(query: Query, name: str) -> int:
    text = query.get(name, "")
    if not text.isdecimal() or len(text) > 15:
        raise BadQuery(f"{name} must be a whole number.")
    return int(text)


def _file(query: Query) -> tuple[str, int]:
    if query.get("kind") not in KINDS:
        raise BadQuery(f"kind must be one of {', '.join(KINDS)}.")
    return query["kind"], number(query, "step")


def _groups(run: Run, query: Query) -> Any:
    return [groups.brief(group, query.get("search", "")) for group in groups.groups(run, *_file(query))]


def _group(run: Run, query: Query) -> Any:
    return groups.in_full(run, groups.find_group(run, *_file(query), query.get("key", "")), tokens="tokens" in query)


ANSWERS: Mapping[str, Callable[[Run, Query], Any]] = {
    "curves": lambda run, _: run.curves(),
    "steps": lambda run, _: run.stored_steps(),
    "groups": _groups,
    "group": _group,
    "follow": lambda run, query: groups.follow(run, query.get("prompt", ""), query.get("dataset", "")),
    "reasons": lambda run, _: run.reasons(),
    "fates": lambda run, query: recent_fates(run.file("ledger.jsonl"), number(query, "step")),
    "place": lambda run, query: find_place(run.file("ledger.jsonl"), number(query, "group"), number(query, "step")),
    "timeline": lambda run, query: timeline(run, number(query, "step")),
}
