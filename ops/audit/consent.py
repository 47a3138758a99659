"""Which claims a server may be asked about. Nothing private goes to it unnamed. No torch here."""

from collections.abc import Mapping

from tllm.ops.core.checkpoints.evidence import is_private
from tllm.ops.core.lifecycle.checks import CHECKS, KeyNeed
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.lifecycle.needs import NewEntry, supply
from tllm.ops.core.settings import Place

_UNSEEN = "replies do not show the token probabilities that it is measured on"


def _obstacle(entry: Entry) -> str | None:
    if (check := CHECKS.get(entry.claim.check)) is None:
        return None
    if not callable(check.served):
        return check.served or _UNSEEN
    if any(map(is_private, entry.claim.files.values())):
        return "it would send the server text that is private to its step, such as model samples"
    return None


def _is_named(entry: Entry, given: Mapping[str, Place]) -> bool:
    name = entry.need and entry.need.name
    return name in given or f"{name}@{entry.number}" in given


def supply_for_server(entries: list[Entry], given: Mapping[str, Place], new: NewEntry) -> None:
    """As `supply`, which would also take data and keys from where the state folder says they are.

    It leaves alone a claim that has a status, so every one that --with does not name gets one.
    """
    keyed = [e for e in entries if isinstance(e.need, KeyNeed) and e.status is None]
    for entry in (entry for entry in entries if entry.status != "superseded"):
        if reason := _obstacle(entry):
            entry.skip(reason)
        elif entry.need and not entry.status and (entry in keyed or not _is_named(entry, given)):
            flag = f"--with {entry.need.name}={entry.need.metavar}"
            entry.skip(f"it would send private prompts to the server: {flag} allows that")
    supply(entries, given, new)
    for entry in entries:
        if reason := _obstacle(entry):  # a key may have brought it
            entry.skip(reason)
        elif entry in keyed and entry.given is not None:  # only a key knows which claims are its
            entry.status, entry.note = None, ""
