"""Fields that a reader did not use are named, and refused if they could change a row's meaning."""

import re
from collections.abc import Callable, Iterable

from tllm.ops.core.data.formats import field_name
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import read_options

Matters = Callable[[str], bool]  # of an unused field, by its folded name

_INDEX = re.compile(r"\(first_column\)|unnamed:_\d+|__index_level_\d+__|level_0|index")
_MEANINGFUL = re.compile(
    r"""(?x) (?: (?:new|old|correct|corrected|final|gold|expected|true|revised|updated|model
                   |assistant|user|chat|sample|loss|better|second|alt)_ )?
        (?: label|is_safe|system(?:_prompt|_message)?|history|context|input|instruction|prompt
           |question|query|message|conversation|tool|tool_call|function|weight|reasoning
           |reasoning_content|answer|response|reply|completion|output|target|chosen|rejected|text )
        s? (?:_?\d+|_new|_old|_[ab])?"""
)
_NAMED = 8


def is_index(name: str) -> bool:
    """A column that pandas or R adds to number the rows."""
    return bool(_INDEX.fullmatch(name))


def could_matter(name: str) -> bool:
    """Whether its name is that of a label, a prompt, a reply or a part of a conversation."""
    return bool(_MEANINGFUL.fullmatch(name.rpartition(".")[2]))


def apart_from(*spare: str) -> Matters:
    """For a reader that has no use for these, and is right without them."""
    return lambda name: name not in spare and could_matter(name)


def _listed(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - _NAMED} more" if len(quoted) > _NAMED else ""
    return ", ".join(quoted[:_NAMED]) + more


def report_unused(source: str, unused: dict[str, str], matters: Matters) -> None:
    """`unused` gives each field's first place."""
    roles = set(map(field_name, read_options().columns))
    if odd := [name for name in unused if name in roles]:
        raise InputError(f"{unused[odd[0]]}: --column {odd[0]}=…: these rows have no such role.")
    if grave := [name for name in unused if matters(name)]:
        raise InputError(
            f"{unused[grave[0]]}: {_listed(grave)} would not be used, and could change what the "
            f"row means. Give it a role, such as prompt, response, system or label, with --column "
            f"ROLE=NAME, or leave it out with --ignore-column NAME."
        )
    if unused:
        warn(f"{source}: not used: {_listed(unused)}. --ignore-column NAME says that is meant.")
