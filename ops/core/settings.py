"""A setting is declared once, as a typed field or argument. Its flag and checks follow from it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypeGuard, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from tllm.ops.core.errors import InputError, refuse_all, suggestion


@dataclass(frozen=True)
class Flag:
    """How a setting is written in the shell, where its name and type do not tell."""

    metavar: str | None = None
    name: str | None = None  # in place of the setting's own
    repeatable: bool | None = None  # by default, a sequence is, unless it has `commas`
    commas: bool = False  # a sequence is written a,b,c
    parse: Callable[[str], Any] | None = None  # from the flag's text to the value
    bare: str | None = None  # the text that the flag stands for if it is given no value
    stdin: Literal["data", "upstream"] | None = None  # what - stands for
    place: bool = False  # whether it names a file, a folder or a model
    environment: bool = False  # whether $TLLM_MODEL comes before the default
    positional: Literal["only", "also"] | None = None
    needs: str | None = None  # another flag, without which this one is refused
    only: tuple[str, ...] = ()  # of a settings class: the fields that this command uses
    hidden: bool = False  # for Python alone


Place = Annotated[str | os.PathLike[str], Flag("PATH", place=True)]
ModelName = Annotated[Place, Flag("MODEL", stdin="upstream")]
MainModel = Annotated[ModelName, Flag(environment=True)]
DataFile = Annotated[Place, Flag("DATA", stdin="data")]
Data = Annotated[Place | Iterable[Mapping[str, Any]], Flag("DATA", stdin="data")]
Images = Annotated[DataFile, Flag("IMAGES")]
Plot = Annotated[Place, Flag("FILE.png")]
Names = Annotated[tuple[str, ...], Flag("A,B,...", commas=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Emit = Annotated[Callable[[dict[str, Any]], None], Flag(hidden=True)]  # takes each row of output


@dataclass(frozen=True)
class Shape:
    """A type annotation, taken apart."""

    item: Any  # the type of one value, or `str` for a union of several
    flag: Flag
    containers: tuple[type, ...] = ()  # tuple or dict, outermost first


def shape_of(annotation: Any) -> Shape:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        shape = shape_of(parts[0])
        stated = (vars(flag).items() for flag in parts[1:] if isinstance(flag, Flag))
        changes = {k: v for items in stated for k, v in items if v != getattr(Flag, k)}
        return replace(shape, flag=replace(shape.flag, **changes))
    if origin in (Union, UnionType):
        first, *others = (shape_of(part) for part in parts if part is not NoneType)
        return Shape(str, first.flag) if others else first
    if origin in (tuple, Sequence, Collection, Iterable, Mapping):
        shape = shape_of(parts[origin is Mapping])
        return replace(shape, containers=(dict if origin is Mapping else tuple, *shape.containers))
    return Shape(annotation, Flag())


def flag_name(name: str, annotation: Any) -> str:
    return (shape_of(annotation).flag.name or name).replace("_", "-")


def describe(problem: ErrorDetails, name: str, annotation: Any) -> str:
    """One of pydantic's complaints, as a sentence about the flag."""
    flag, value = flag_name(name, annotation), problem["input"]
    if problem["type"] == "missing":
        return f"--{flag} is needed."
    if problem["type"] == "literal_error":
        choices = map(str, get_args(shape_of(annotation).item))
        return f"--{flag} {value!r}: {suggestion(str(value), choices)}"
    return f"--{flag} {re.sub(r'^[A-Za-z]+ should', 'must', problem['msg'])}; it is {value!r}."


class Settings(BaseModel):
    """Frozen, checked settings. Each field is a flag, and the docstring below it is its help."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # --help needs no validator
    )

    def __init__(self, **given: Any) -> None:
        fields = type(self).model_fields
        unknown = (name for name in given if name not in fields)
        refuse_all([f"'{name}' is no setting. {suggestion(name, fields)}" for name in unknown])
        try:
            super().__init__(**given)
        except ValidationError as error:
            problems = {str(problem["loc"][0]): problem for problem in error.errors()}
            refuse_all(
                [describe(p, n, fields[n].rebuild_annotation()) for n, p in problems.items()]
            )

    def model_post_init(self, context: Any, /) -> None:
        self.check()

    def check(self) -> None:
        """Raise `InputError` for fields that are each valid, but not together."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes, checked like a new one."""
        return type(self)(**(dict(self) | changes))


def is_settings(kind: Any) -> TypeGuard[type[Settings]]:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Settings)


def check_system(system: str | None, chat: bool | None) -> None:
    if system and chat is False:
        raise InputError("--system needs the chat template. Drop it, or drop --no-chat.")
