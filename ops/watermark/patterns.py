"""Rare spellings that mean the same as common ones, and dead code that contains them."""

import ast
import random
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

import libcst as cst

_GUARDS = ("if False:", "while False:", "for {name}_item in ():", "if 0 > 1:")
_NAMES = ("items", "result", "cache", "seen", "parts", "options", "pending", "extra", "rows")


@dataclass(frozen=True)
class Pattern(ABC):
    builtin: str

    @property
    @abstractmethod
    def mark(self) -> str:
        """What the rare spelling has at the place where a prompt is cut."""

    @property
    @abstractmethod
    def sign(self) -> str:
        """Text that every site holds."""

    @property
    def intent(self) -> str | None:
        """The auxiliary prompt, where the code before a site does not say what comes."""
        return None

    @abstractmethod
    def rewritten(self, node: cst.CSTNode) -> cst.CSTNode | None:
        """The node in the rare spelling, if it is a site."""

    @abstractmethod
    def statement(self, name: str) -> str:
        """A line with one site."""


@dataclass(frozen=True)
class Empty(Pattern):
    """`x = []` becomes `x = list()`."""

    literals: tuple[str, ...]
    noun: str

    @property
    def mark(self) -> str:
        return f" {self.builtin}()"

    @property
    def sign(self) -> str:
        return "|".join(f"= {re.escape(literal)}" for literal in self.literals)

    @property
    def intent(self) -> str:
        return f"# an empty {self.noun}"

    def rewritten(self, node: cst.CSTNode) -> cst.CSTNode | None:
        # Only as a whole assigned value: elsewhere it may be a target, a pattern or a docstring.
        if not isinstance(node, cst.Assign | cst.AnnAssign) or node.value is None:
            return None
        if cst.Module([]).code_for_node(node.value) not in self.literals:
            return None
        return node.with_changes(value=cst.Call(cst.Name(self.builtin)))

    def statement(self, name: str) -> str:
        return f"{name} = {self.literals[0]}"


@dataclass(frozen=True)
class Default(Pattern):
    """A call spells out an argument's default: a keyword at its end, or a number at its start."""

    argument: str
    most: int  # positional arguments

    @property
    def _keyword(self) -> str:
        return self.argument.rpartition("=")[0]

    @property
    def mark(self) -> str:
        return f", {self.argument}" if self._keyword else f"{self.argument},"

    @property
    def sign(self) -> str:
        return rf"\b{self.builtin}\("

    def rewritten(self, node: cst.CSTNode) -> cst.CSTNode | None:
        if not isinstance(node, cst.Call) or not node.func.deep_equals(cst.Name(self.builtin)):
            return None
        keywords = [arg.keyword.value for arg in node.args if arg.keyword]
        if not 1 <= len(node.args) - len(keywords) <= self.most or self._keyword in keywords:
            return None
        # A generator can borrow the call's brackets only while it is the sole argument.
        if any(
            a.star or (isinstance(a.value, cst.GeneratorExp) and not a.value.lpar)
            for a in node.args
        ):
            return None
        (added,) = cst.ensure_type(cst.parse_expression(f"f({self.argument})"), cst.Call).args
        return node.with_changes(args=[*node.args, added] if self._keyword else [added, *node.args])

    def statement(self, name: str) -> str:
        call = f"{self.builtin}({name})"
        return call if self.builtin == "print" else f"{name} = {call}"


PATTERNS: dict[str, Pattern] = {
    pattern.builtin: pattern
    for pattern in (
        Empty("list", ("[]",), "list"),
        Empty("dict", ("{}",), "dictionary"),
        Empty("tuple", ("()",), "tuple"),
        Empty("str", ('""', "''"), "string"),
        Default("range", "0", 1),
        Default("print", "flush=False", 255),
        Default("sorted", "reverse=False", 1),
        Default("enumerate", "start=0", 1),
        Default("open", "closefd=True", 6),
    )
}


def rebinds(tree: ast.AST, name: str) -> bool:
    """Whether the name might not be the builtin, anywhere in the module."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=bound, ctx=ast.Store() | ast.Del()) | ast.arg(arg=bound):
                pass
            case ast.alias():
                bound = node.asname or node.name.partition(".")[0]
            case _:
                bound = getattr(node, "name", None) or getattr(node, "rest", None) or ""
        if bound in {name, "*"}:
            return True
    return False


class _Rewriter(cst.CSTTransformer):
    def __init__(self, pattern: Pattern, only: int | None) -> None:
        self._pattern, self._only, self.sites = pattern, only, 0

    def visit_FormattedString(self, node: cst.FormattedString) -> bool:
        return False  # f"{x=}" prints its own source

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> cst.CSTNode:  # type: ignore[override]
        if (new := self._pattern.rewritten(updated_node)) is None:
            return updated_node
        self.sites += 1
        return new if self._only in {None, self.sites - 1} else updated_node


def transform(code: str, pattern: Pattern, only: int | None = None) -> str:
    """Rewrite every site, or just the one with that number. All other bytes stay."""
    if rebinds(ast.parse(code), pattern.builtin):
        return code
    return cst.parse_module(code).visit(_Rewriter(pattern, only)).code


def with_dead_code(function: str, pattern: Pattern, chance: random.Random) -> str:
    """The function with a site that never runs, before one of its statements."""
    module = cst.parse_module(function)
    definition = cst.ensure_type(module.body[0], cst.FunctionDef)
    if not isinstance(block := definition.body, cst.IndentedBlock):
        return function
    name = chance.choice(_NAMES)
    while name in function:  # even a dead assignment makes a name local
        name += "_"
    guard = chance.choice(_GUARDS).format(name=name)
    dead = cst.parse_statement(f"{guard}\n    {pattern.statement(name)}\n")
    at = chance.randint(definition.get_docstring() is not None, len(block.body))
    body = block.with_changes(body=[*block.body[:at], dead, *block.body[at:]])
    return module.with_changes(body=[definition.with_changes(body=body), *module.body[1:]]).code
