"""What the source defines, read without importing it, so that no installed version shows through.

Reading also finds what importing cannot: attributes set in `__init__`, and their docstrings.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """A class, a function or an assignment, at the top of a module or within a class."""

    module: str
    name: str
    node: ast.stmt
    doc: str

    @property
    def decorators(self) -> list[str]:
        return [ast.unparse(node) for node in getattr(self.node, "decorator_list", ())]


@functools.cache
def parse(module: str) -> ast.Module:
    path = ROOT.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text(encoding="utf-8"))


def exports(module: str) -> list[str]:
    return ast.literal_eval(find(module, "__all__").node.value)


@functools.cache
def find(module: str, name: str) -> Definition | None:
    """What `name` means in `module`, following imports. None if it is not ortkit's."""
    body = parse(module).body
    for definition in definitions(module, body):
        if definition.name == name:
            return definition
    guarded = (node for block in body if isinstance(block, ast.If) for node in block.body)
    for node in (*body, *guarded):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ortkit":
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    return find(node.module, alias.name)
    return None


def definitions(module: str, body: Sequence[ast.stmt], prefix: str = "") -> Iterator[Definition]:
    """Those in `body`. Of assignments, only the ones to `prefix` and a name."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.ClassDef | Function):
            yield Definition(module, node.name, node, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if target.startswith(prefix) and target.removeprefix(prefix).isidentifier():
                yield Definition(module, target.removeprefix(prefix), node, _text(following))


def members(owner: Definition) -> dict[str, Definition]:
    """A class's attributes and methods, then those that it inherits from ortkit's own classes."""
    found = {}
    for member in definitions(owner.module, owner.node.body):
        found.setdefault(member.name, member)
        if member.name == "__init__":
            for attribute in _set_on_self(member):
                found.setdefault(attribute.name, attribute)
    for base in bases(owner):
        for name, inherited in members(base).items():
            own = found.setdefault(name, inherited)
            found[name] = Definition(own.module, name, own.node, own.doc or inherited.doc)
    return found


def bases(owner: Definition) -> list[Definition]:
    found = (find(owner.module, ast.unparse(base).partition("[")[0]) for base in owner.node.bases)
    return [base for base in found if base and isinstance(base.node, ast.ClassDef)]


def _set_on_self(method: Definition) -> Iterator[Definition]:
    for node in ast.walk(method.node):
        if isinstance(node, ast.stmt) and hasattr(node, "body"):
            yield from definitions(method.module, node.body, "self.")


def _text(node: ast.stmt | None) -> str:
    """The string that stands alone after an assignment is its docstring."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return inspect.cleandoc(str(node.value.value))
    return ""
