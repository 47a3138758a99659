"""From an operation's arguments and settings to flags, and from the flags' values back."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic_core import PydanticUndefined

from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.operation import documented
from tllm.ops.core.settings import Settings, Shape, flag_name, is_settings, shape_of

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Setting:
    """One flag."""

    name: str  # as it is typed, without the dashes
    shape: Shape
    default: Any
    text: str
    owner: type[Settings] | None  # None for an argument of the operation

    @property
    def key(self) -> str:
        """Its name among the parser's values."""
        return self.name.replace("-", "_")

    @property
    def repeatable(self) -> bool:
        flag, containers = self.shape.flag, self.shape.containers
        return len(containers) > flag.commas if flag.repeatable is None else flag.repeatable

    def parameters(self, heading: str) -> Iterator[inspect.Parameter]:
        """What typer makes the flag from. Only values that the user gives are taken from it."""
        flag, kind = self.shape.flag, self._kind
        argument = partial(typer.Argument, rich_help_panel=heading)
        if flag.positional == "only":
            yield _parameter(
                self.key, str, argument(metavar=flag.metavar, help=self._help), REQUIRED
            )
            return
        if flag.positional == "also":
            twin = argument(metavar=f"[{self.name.upper()}]", help=f"The same as --{self.name}.")
            yield _parameter(f"{self.key}_argument", str, twin, None)
        spelling = f"--{self.name}"
        if kind is bool and self.default is not False:
            spelling += f"/--no-{self.name}"
        option = typer.Option(
            spelling, metavar=flag.metavar, help=self._help, rich_help_panel=heading
        )
        many = list[kind] if self.repeatable else kind  # type: ignore[valid-type]
        yield _parameter(self.key, many, option, self._shown_default)

    @property
    def _kind(self) -> Any:
        """The type that the parser reads. It has choices of words, but not of numbers."""
        flag, item = self.shape.flag, self.shape.item
        if flag.commas or flag.parse:
            return str
        if get_origin(item) is Literal:
            return item if isinstance(get_args(item)[0], str) else int
        return item if item in (int, float, bool) else str

    @property
    def _shown_default(self) -> Any:
        if self.default is REQUIRED or not self.shape.containers:
            return None if self.shape.flag.environment else self.default
        return ",".join(map(str, self.default or ())) or None

    @property
    def _help(self) -> str:
        """What the text says from "In Python" on is not about the flag."""
        flag = self.shape.flag
        meaning, _, default = self.text.partition(" In Python")[0].partition(" Default: ")
        if flag.environment and not default:
            default = f"$TLLM_MODEL, then {self.default}."
        notes = ["Give - to read it from a pipe."] * (flag.stdin == "upstream")
        notes += ["Repeatable."] * self.repeatable + [f"Default: {default}"] * bool(default)
        return " ".join([meaning, *notes])

    def value(self, given: Any) -> Any:
        """What the operation gets for what was typed."""
        if dict in self.shape.containers and self.repeatable:
            return {name: self._one(text) for name, text in self._named(given).items()}
        return tuple(map(self._one, given)) if self.repeatable else self._one(given)

    def _one(self, text: Any) -> Any:
        flag = self.shape.flag
        if flag.place and not text:  # an unset shell variable, which must not mean the default
            raise InputError(f"--{self.name} is empty. Give it a value, or leave it out.")
        if flag.parse:
            return flag.parse(text)
        return tuple(filter(None, map(str.strip, text.split(",")))) if flag.commas else text

    def _named(self, given: list[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for text in given:
            name, _, value = (part.strip() for part in text.partition("="))
            if not name or not value:
                raise InputError(f"--{self.name} {text!r}: write a name, = and its value.")
            if name in found:
                raise InputError(f"--{self.name}: the name {name!r} is given twice.")
            found[name] = value
        return found


@dataclass(frozen=True)
class FlagGroup:
    """The flags that together make an operation's arguments, or one settings object."""

    make: Callable[..., Any]
    members: dict[str, "Setting | FlagGroup"]
    optional: bool = False  # whether it is None without its flags
    needs: tuple[str, ...] = ()  # the members that it cannot be made without

    @property
    def settings(self) -> Iterator[Setting]:
        for member in self.members.values():
            yield from member.settings if isinstance(member, FlagGroup) else [member]

    def value(self, given: Mapping[str, Any]) -> Any:
        found = {}
        for name, member in self.members.items():
            if isinstance(member, FlagGroup):
                found[name] = member.value(given)
            elif member.key in given:
                found[name] = member.value(given[member.key])
        found = {name: value for name, value in found.items() if value is not None}
        absent = self.optional and not (found and found.keys() >= set(self.needs))
        return None if absent else self.make(**found)


def of_operation(function: Callable[..., Any], defaults: Mapping[str, Any]) -> FlagGroup:
    texts = documented(function)
    found = {
        name: _member(name, p.annotation, defaults.get(name, p.default), texts[name], None)
        for name, p in inspect.signature(function, eval_str=True).parameters.items()
    }
    return FlagGroup(dict, {name: member for name, member in found.items() if member})


def of_settings(
    model: type[Settings], only: tuple[str, ...] = (), *, optional: bool = False
) -> FlagGroup:
    members, needs = {}, []
    for name, field in model.model_fields.items():
        default = field.default
        if default is PydanticUndefined:
            needs.append(name)
            default = None if optional else REQUIRED
        text = " ".join((field.description or "").split())
        member = _member(name, field.rebuild_annotation(), default, text, model)
        if member and name in (only or (name,)):
            members[name] = member
    return FlagGroup(model, members, optional, tuple(needs))


def _member(
    name: str, annotation: Any, default: Any, text: str, owner: type[Settings] | None
) -> Setting | FlagGroup | None:
    shape = shape_of(annotation)
    if shape.flag.hidden:
        return None
    if is_settings(shape.item):
        return of_settings(shape.item, shape.flag.only, optional=default is None)
    return Setting(flag_name(name, annotation), shape, default, text, owner)


def _parameter(name: str, kind: Any, declaration: Any, default: Any) -> inspect.Parameter:
    kind = kind | None if default is None else kind
    annotation: Any = Annotated[kind, declaration]
    # A flag may be named by a Python keyword, as --with is.
    return inspect.Parameter(
        f"{name}_", inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default
    )
