"""How baked steering lasts through later steps. No torch here."""

from typing import TYPE_CHECKING

from tllm.ops.core.keeping.drills import KEEPERS, Contradiction, Drill, Keeper, level_drill
from tllm.ops.core.keeping.lessons import Lessons, repeated_in
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.text.samples import Sample
from tllm.ops.steer.claims import stored_pairs, topic_words

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model


def _topic(model: "Model", entry: Entry) -> list[Drill]:
    words = topic_words(model, stored_pairs(entry), entry.settings["chat"])
    return [level_drill(entry, words, "row")]


def _reversed(entry: Entry, lessons: Lessons) -> Contradiction | None:
    """The new data has the topic's own texts, and pushes them the other way."""
    was_lowered = any(topic["strength"] > 0 for topic in entry.settings["topics"])
    opposed = lessons.taught if was_lowered else lessons.forgotten
    texts = [Sample("", text=pair.with_topic) for pair in stored_pairs(entry)] if opposed else []
    is_reversed = 2 * len(repeated_in(texts, opposed)) >= len(texts) > 0
    return Contradiction([], True, "the new step reverses its topic") if is_reversed else None


KEEPERS["steer.topic_loss"] = Keeper(_topic, "the steering", contradiction=_reversed)
