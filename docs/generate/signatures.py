"""A definition's signature, as one line of Python."""

import ast
import re

from definitions import Definition, Function, find, members

_EMPTY = {"dict": "{}", "list": "[]", "tuple": "()"}


def signature(definition: Definition, name: str) -> str:
    node = definition.node
    if not isinstance(node, Function):
        return _attribute(definition, name)
    returns = ast.unparse(node.returns)
    if any(decorator.endswith("property") for decorator in definition.decorators):
        return f"{name}: {returns}"
    words = ["async"] if isinstance(node, ast.AsyncFunctionDef) else []
    words += [word for word in definition.decorators if word in ("classmethod", "staticmethod")]
    return " ".join([*words, f"{name}({_parameters(definition)}) -> {returns}"])


def constructor(owner: Definition, name: str) -> str | None:
    """How a class is called. A record's types and defaults are left to its list of fields."""
    inside = members(owner)
    if "__init__" in inside:
        return f"{name}({_parameters(inside['__init__'])})"
    dataclass = next((word for word in owner.decorators if word.startswith("dataclass")), None)
    if dataclass is None:
        return None
    fields = [
        ("*" if field.name == "_" else field.name) + ("=..." if field.node.value else "")
        for field in inside.values()
        if isinstance(field.node, ast.AnnAssign)
    ]
    return f"{name}({', '.join(['*'] * ('kw_only=True' in dataclass) + fields)})"


def type_names(text: str) -> list[str]:
    """The capitalised names in a signature."""
    return re.findall(r"(?<![\w.])[A-Z]\w*[a-z]\w*", text)


def _parameters(function: Definition) -> str:
    text = re.sub(r"^(self|cls)\b(, /)?(, )?", "", ast.unparse(function.node.args))
    spaced = re.sub(r"(: [^=]+)=", r"\1 = ", text)  # as PEP 8 has it for annotated defaults
    return _with_values(function.module, spaced)


def _with_values(module: str, text: str) -> str:
    """A default that is one of the module's constants becomes its value; a sentinel, `...`."""

    def value(match: re.Match[str]) -> str:
        constant = find(module, match[0])
        if constant and isinstance(constant.node.value, ast.Constant):
            return ast.unparse(constant.node.value)
        return "..." if match[0].startswith("_") else match[0]

    return re.sub(r"(?<== )[A-Z_]+\b", value, text)


def _attribute(definition: Definition, name: str) -> str:
    node = definition.node
    annotation = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
    if annotation == "TypeAlias":
        is_quoted = isinstance(node.value, ast.Constant)
        return f"{name} = {node.value.value if is_quoted else ast.unparse(node.value)}"
    text = f"{name}: {annotation}" if annotation else name
    default = _default(node.value) if _is_field(node) else None
    return _with_values(definition.module, f"{text} = {default}") if default else text


def _is_field(node: ast.stmt) -> bool:
    return isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)


def _default(value: ast.expr | None) -> str | None:
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "field":
        given = {keyword.arg: ast.unparse(keyword.value) for keyword in value.keywords}
        if factory := given.get("default_factory"):
            return _EMPTY.get(factory, f"{factory}()")
        return given.get("default")
    return ast.unparse(value) if value else None
