"""Facts and sections that several commands' pages have."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ortkit._util.json_values import plain
from ortkit._util.text import fold_names, format_shape
from ortkit.options import Options
from ortkit.report.blocks import LabelledText, Note, Section, View
from ortkit.report.formats.bench import ModelFacts, Report, SessionFacts
from ortkit.report.formats.document import Document
from ortkit.report.formats.profile import Profile
from ortkit.report.wording import format_options
from ortkit.samples import InputNote

_ALWAYS_SHOWN = ("intra_threads", "inter_threads", "mem_arena", "pool_size")


def facts(texts: Mapping[str, Any], views: View = View.ALL) -> list[LabelledText]:
    return [LabelledText(label, text, views=views) for label, text in texts.items()]


def set_up(model: ModelFacts, more: Mapping[str, Any]) -> Section:
    digest = LabelledText("SHA-256", model.sha256, views=View.HTML)
    return Section("Set-up", [LabelledText("Model", model.path), digest, *facts(more)])


def session_facts(report: Report | Profile) -> dict[str, Any]:
    return {
        "Provider": describe_provider(report),
        "Options": describe_options(report, callers=report.settings["callers"]),
        "Machine": describe_machine(report.environment),
    }


def inputs_section(
    inputs: Iterable[InputNote], guesses: Sequence[str], shapes: Sequence[str] = ()
) -> Section:
    described = {e.name: f"{e.dtype} {format_shape(e.shape)}: {e.source}" for e in inputs}
    lines = [f"{name} {description}" for name, description in fold_names(described)]
    mixed = shapes and f"{', '.join(shapes)}; Inputs shows the first"
    texts = {"Inputs": lines, "Shapes": mixed, "Guesses": guesses}
    return Section("Workload", facts(texts, ~View.MARKDOWN))


def problems(report: Document, failures: Sequence[str] = ()) -> list[Note]:
    """The notes that end every report."""
    return [
        Note("Warnings", report.warnings, "warning", label_in={View.MARKDOWN: "Warning"}),
        Note("Failed", failures, "bad"),
        Note("Incomplete", report.stop_reason, "bad"),
    ]


def describe_machine(environment: Mapping[str, object]) -> str:
    return "{cpu}; usable cores: {usable_cores}; onnxruntime {onnxruntime}".format_map(environment)


def describe_provider(session: SessionFacts) -> list[str]:
    nodes = ", ".join(f"{count:,} on {name}" for name, count in session.placement.items())
    reasons = describe_passed_over(session.fallbacks, session.not_installed)
    passed_over = (f"passed over {line}" for line in reasons)
    return [f"{session.provider} ({session.device.name}); nodes: {nodes or 'none'}", *passed_over]


def describe_passed_over(reasons: Mapping[str, str], not_installed: Sequence[str]) -> list[str]:
    """That a provider was never installed is no news, so it is left out."""
    return [f"{name}: {why}" for name, why in reasons.items() if name not in not_installed]


def describe_options(session: SessionFacts, **more: object) -> list[str]:
    unapplied = (f"{name} was not applied: {why}" for name, why in session.unapplied.items())
    return [format_options(notable_options(session.options) | more), *unapplied]


def notable_options(options: Mapping[str, object]) -> dict[str, object]:
    """The main options, and those that differ from the defaults."""
    defaults = plain(Options())
    shown = {
        name: value
        for name, value in options.items()
        if name in _ALWAYS_SHOWN or (name != "provider" and value != defaults.get(name))
    }
    if isinstance(batching := shown.get("batching"), dict):
        del shown["batching"]
        shown |= batching
    return shown
