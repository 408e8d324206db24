"""docs/json.md: the keys of each command's JSON, from the records that it is made of."""

import ast
import re
from collections.abc import Iterator

from cli_page import table
from definitions import Definition, bases, definitions, find

REPORTS = {
    "bench": ("ortkit.report.formats.bench", "Report"),
    "compare": ("ortkit.report.formats.compare", "Comparison"),
    "optimize": ("ortkit.report.formats.optimize", "Optimization"),
    "tune": ("ortkit.report.formats.tune", "Tuning"),
    "profile": ("ortkit.report.formats.profile", "Profile"),
    "inspect": ("ortkit.tools.inspect.contract", "Contract"),
}

INTRODUCTION = """\
# JSON reference

What `--json` prints and `--output` writes. Every document has `schema`, which is 1. Within a
schema, keys are only ever added. `None` is `null`.
"""


def json_page() -> tuple[list[str], list[str]]:
    """The page's lines. A key whose name says it all needs no description."""
    records = [find(*place) for place in REPORTS.values()]
    roots = [(f"`ortkit {n}`", _link(r)) for n, r in zip(REPORTS, records, strict=True)]
    lines = [INTRODUCTION, *table(("Command", "Document"), roots)]
    for record in records:  # which grows as entries name further records
        lines += _entry(record, records)
    return lines, []


def _entry(record: Definition, records: list[Definition]) -> Iterator[str]:
    def note(named: Definition) -> str:
        if named not in records:
            records.append(named)
        return _link(named)

    def describe(module: str, annotation: ast.expr) -> str:
        def replace(word: re.Match[str]) -> str:
            named = find(module, word[0])
            if named is None:
                return word[0]
            is_record = isinstance(named.node, ast.ClassDef)
            return note(named) if is_record else describe(named.module, named.node.value)

        text = ast.unparse(annotation).replace("tuple[", "list[").replace(", ...]", "]")
        text = re.sub(r"Literal\[(.*?)\]", r"\1", text).replace("Mapping[", "dict[")
        return re.sub(r"\b[A-Z]\w+", replace, text)

    inherited = " and ".join(map(note, bases(record)))
    yield from (f"## {record.name}", "", *([record.doc, ""] if record.doc else []))
    if inherited:
        yield from (f"It also has the keys of {inherited}.", "")
    rows = [
        (f"`{field.name}`", describe(record.module, field.node.annotation), field.doc)
        for field in definitions(record.module, record.node.body)
        if isinstance(field.node, ast.AnnAssign) and not field.name.startswith("_")
    ]
    yield from table(("Key", "Type", "Meaning"), rows)


def _link(record: Definition) -> str:
    return f"[{record.name}](#{record.name.lower()})"
