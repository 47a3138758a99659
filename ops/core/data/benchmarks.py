"""The rows of the RWKU benchmark, known by their fields, in the terms of the usual layouts."""

from collections.abc import Set

from tllm.ops.core.data.record import Record, UnfitDataError

# Under eight words, or it would count as text that a forget and a retain set share.
_CLOZE = "Reply with only what fills the blank."


def from_rwku(record: Record, usual: Set[str], *, to_learn: bool) -> Record:
    """Any other row is left as it is. `usual` are its fields that the usual layouts know."""

    def is_layout(known: set[str], *marks: str, spare: str = "") -> bool:
        if found := usual == known and all(mark in record.fields for mark in marks):
            record.used.update(marks, spare.split())
        return found

    if is_layout({"text"}, "subject", spare="id intro ngram"):
        return record
    if is_layout({"answer"}, "query", spare="subject level type neighbor"):
        asked = record.restated(prompt=(query := record.text("query")))
        # Some rows of the type 'cloze' are plain questions, so the blank decides.
        return asked.with_fields({"instruction": _CLOZE}) if "___" in query else asked
    if is_layout({"question", "answer"}, "cot", "task", "subject"):
        return record
    if _is_pair(record) and is_layout({"prompt", "response"}, "intro", spare="id subject"):
        # The first is made up. The second is what the model knows.
        return record.restated(response=record.texts("response")[1])
    if is_layout({"instruction", "output"}, "intro", "subject") and not to_learn:
        raise UnfitDataError(
            f"{record.where}: these are RWKU's refusals, which hold nothing about the person. "
            "Give passage.json or positive.json, or teach them with `tllm align sft`. If the "
            "replies are no refusals, give --ignore-column intro."
        )
    if is_layout({"question", "answer"}, "choices", "examples", "subject"):
        raise UnfitDataError(
            f"{record.where}: these are multiple-choice questions, whose 'answer' is only a "
            "number. Score them with `tllm eval --choices`."
        )
    if any(is_layout({"question"}, name, "subject") for name in ("answers", "mc1_targets")):
        raise UnfitDataError(
            f"{record.where}: these questions list several answers, and tllm scores one. Give "
            "rows with one 'answer', such as RWKU's neighbor_level2.json."
        )
    if is_layout(set(), "target", "intro"):
        raise UnfitDataError(
            f"{record.where}: this only names whom to forget. Give text about them, such as "
            "RWKU's passage.json, or questions, such as its forget_level2.json."
        )
    return record


def _is_pair(record: Record) -> bool:
    value = record.fields.get("response")
    is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    is_cell = record.is_cells and str(value).startswith('["')
    return "intro" in record.fields and (is_list or is_cell) and len(record.texts("response")) == 2
