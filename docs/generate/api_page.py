"""docs/api.md: what the public modules export, and the types that their signatures name."""

import ast
import re
import textwrap
from collections.abc import Iterator

from definitions import ROOT, Definition, Function, bases, exports, find, members, parse
from signatures import constructor, signature, type_names

MODULES = (
    "ortkit",
    "ortkit.errors",
    "ortkit.compat",
    "ortkit.metrics",
    "ortkit.optimize",
    "ortkit.ray",
    "ortkit.plugin",
    "ortkit.testing",
    "ortkit.bench.scenarios",
)

# The page that explains what a package, or one of its modules, defines.
TOPICS = {
    "bench": "scenarios.md",
    "compat": "migrating.md",
    "device": "tensors.md",
    "engine": "getting-started.md",
    "metrics": "serving.md",
    "optimize": "faster.md",
    "options": "options.md",
    "plugin": "hooks.md",
    "ray": "ray.md",
    "report.formats.bench": "scenarios.md",
    "report.formats.optimize": "faster.md",
    "samples": "scenarios.md",
    "serving": "serving.md",
    "session": "getting-started.md",
    "session.stateful.state": "state.md",
    "shapes": "shapes.md",
    "testing": "writing-a-provider.md",
}

# Classes that only ortkit makes, so that their constructors may change.
MADE_BY_ORTKIT = {
    *("Binding", "Buffer", "Context", "Device", "ModelInfo", "Pool", "PoolStats", "Ranking"),
    *("Result", "Scratchpad", "Session", "ShapeContext", "State", "StoredModel", "Tensor"),
}

# Members that are for ortkit's other modules, and not for its users.
INTERNAL = {
    "Buffer": "element",
    "Context": "admit budget coarse_target keep_if_stopped mix require_batch_dim scenario "
    "target workload",
    "DLPackTensor": "element padded shape",
    "MemoryInfo": "place",
    "Outcome": "skipped",
}

INTERNAL_TYPES = {
    "Accuracy",
    "Attempt",
    "Limits",
    "MetricResult",
    "ModelFacts",
    "ModelSource",
    "Settings",
    "TriedVersion",
}

INTRODUCTION = """\
# API reference

Every public name, with its signature. Each entry links to the page that explains its topic. Any
other module or member is internal, and so is a constructor that is not shown.
"""


def api_page() -> tuple[list[str], list[str]]:
    """The page's lines, and what has no description."""
    page = _Page()
    return list(page.lines()), page.undescribed


def public_signatures() -> dict[str, str]:
    """Each name on the page, as "Class.member" for a member, with its signature if it has one."""
    page = _Page()
    list(page.lines())
    return page.signatures


class _Page:
    def __init__(self) -> None:
        self.undescribed: list[str] = []
        self.signatures: dict[str, str] = {}
        self._named: list[Definition] = []
        # A name that several modules export is described once: where it is defined, or else first.
        self._homes: dict[Definition, str] = {}
        for module in MODULES:
            for name in exports(module):
                definition = find(module, name)
                if definition not in self._homes or definition.module == module:
                    self._homes[definition] = module

    def lines(self) -> Iterator[str]:
        yield from (INTRODUCTION, "| Module | Exports |", "|---|---|")
        for module in MODULES:
            links = ", ".join(f"[{name}](#{name.lower()})" for name in exports(module))
            yield f"| [`{module}`](#module-{module.replace('.', '')}) | {links} |"
        for module in MODULES:
            yield from ("", f"## Module `{module}`", "", _prose(ast.get_docstring(parse(module))))
            for name in exports(module):
                if self._homes[definition := find(module, name)] == module:
                    yield from self._entry(definition, name, exported=True)
        yield from self._other_types()

    def _other_types(self) -> Iterator[str]:
        yield from ("", "## Types in signatures", "", "These are not exported.")
        aliases = {}
        for definition in self._named:  # which grows as entries name further types
            if isinstance(definition.node, ast.ClassDef):
                yield from self._entry(definition, definition.name, exported=False)
            else:
                text = self._note(definition, signature(definition, definition.name))
                aliases.setdefault(text, _item(text, definition.doc))
        yield from ("", "### Aliases", "", *sorted(aliases.values()))

    def _entry(self, definition: Definition, name: str, *, exported: bool) -> Iterator[str]:
        is_class = isinstance(definition.node, ast.ClassDef)
        yield from ("", f"### {name}", "")
        if not is_class:
            call = signature(definition, name) if isinstance(definition.node, Function) else None
        else:
            call = exported and name not in MADE_BY_ORTKIT and constructor(definition, name)
        self.signatures[name] = call or ""
        if call:
            yield from (f"`{self._note(definition, call)}`", "")
        if not definition.doc:
            self.undescribed.append(f"Give {definition.module}.{definition.name} a docstring")
        yield _prose(definition.doc)
        if remarks := " ".join(_remarks(definition)):
            yield from ("", remarks)
        if is_class and (items := list(self._members(definition))):
            yield from ("", *items)

    def _members(self, owner: Definition) -> Iterator[str]:
        for name, member in members(owner).items():
            if _is_public(owner, member):
                if not (member.doc or _is_described_elsewhere(owner, member)):
                    self.undescribed.append(f"Give {owner.module}.{owner.name}.{name} a docstring")
                text = self.signatures[f"{owner.name}.{name}"] = signature(member, name)
                yield _item(self._note(member, text), member.doc)

    def _note(self, definition: Definition, text: str) -> str:
        """Remembers which of ortkit's types a signature names, so that each gets an entry."""
        for name in type_names(text):
            named = None if name in INTERNAL_TYPES else find(definition.module, name)
            if named and named not in self._homes and named not in self._named:
                self._named.append(named)
        return text


def _is_public(owner: Definition, member: Definition) -> bool:
    if member.name.startswith("_"):
        return member.name.endswith("__") and member.name != "__init__" and bool(member.doc)
    is_pytests = member.name.startswith("test_") or "pytest.fixture" in member.decorators
    return not is_pytests and member.name not in INTERNAL.get(owner.name, "").split()


def _is_described_elsewhere(owner: Definition, member: Definition) -> bool:
    """A record's docstring may leave its fields to a page, which must then name them."""
    pages = (ROOT / page for page in re.findall(r"docs/[\w-]+\.md", owner.doc))
    return isinstance(member.node, ast.AnnAssign) and any(
        f"`{member.name}`" in page.read_text(encoding="utf-8") for page in pages
    )


def _remarks(definition: Definition) -> Iterator[str]:
    if isinstance(definition.node, ast.ClassDef):
        inherited = [base.name for base in bases(definition)]
        if {"Closeable", "Handle"} & {*inherited}:
            yield "A context manager, which closes on exit."
        shown = [
            f"`{name}`"
            for name in map(ast.unparse, definition.node.bases)
            if not name.startswith("_")
            and (name.partition("[")[0] not in inherited or name.endswith("Error"))
        ]
        if shown:
            yield f"Bases: {', '.join(shown)}."
    module = definition.module.removeprefix("ortkit.")
    topic = TOPICS.get(module) or TOPICS.get(module.partition(".")[0])
    if topic and "docs/" not in definition.doc:
        yield f"See {_link(topic)}."


def _item(code: str, doc: str) -> str:
    if not doc:
        return f"- `{code}`"
    summary, sections = _split(doc)
    lines = [f"- `{code}`<br>", f"  {' '.join(summary.split())}"]
    return "\n".join(lines + [f"  {line}".rstrip() for line in sections])


def _prose(doc: str) -> str:
    summary, sections = _split(doc)
    return "\n".join([summary, *([""] if sections else []), *sections])


def _split(doc: str) -> tuple[str, list[str]]:
    """A docstring's opening, and its Args, Returns, Raises and Example as lines of Markdown."""
    doc = re.sub(r"docs/([\w-]+\.md)", lambda match: _link(match[1]), doc)
    summary, *parts = re.split(r"\n\n(Args|Returns|Raises|Example):\n", doc)
    lines = []
    for heading, indented in zip(parts[::2], parts[1::2], strict=True):
        body = textwrap.dedent(indented)
        if heading == "Example":
            lines += ["", "```pycon", *body.splitlines(), "```"]
        elif heading == "Returns":
            lines.append(f"- Returns: {' '.join(body.split())}")
        else:
            for entry in re.split(r"\n(?=\S)", body):
                name, _, text = " ".join(entry.split()).partition(": ")
                lines.append(f"- {'Raises ' * (heading == 'Raises')}`{name}`: {text}")
    return summary, lines


def _link(page: str) -> str:
    title = (ROOT / "docs" / page).read_text(encoding="utf-8").partition("\n")[0]
    return f"[{title.removeprefix('# ')}]({page})"
