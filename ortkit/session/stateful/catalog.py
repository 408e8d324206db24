"""What the states of one session share: their layouts, and what runs and moves them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from ortkit._util.text import format_names, suggest
from ortkit.analysis.state import FoundLinks, StateLayout, describe_state, find_links, may_continue
from ortkit.errors import InputError
from ortkit.session.loaded import LoadedModel, Runner
from ortkit.session.signature import is_numeric_tensor
from ortkit.session.stateful.storage import Mover

_HOW_TO_LINK = "Name every link: session.stateful(links={output: input, ...})."
_MOST_DOUBTS_SHOWN = 4


class StateCatalog:
    """The graph is analysed once for each set of links, however many states there are."""

    def __init__(self, model: LoadedModel, runner: Runner) -> None:
        self.model, self.runner, self.mover = model, runner, Mover(model)
        self._layouts: dict[tuple[tuple[str, str], ...], StateLayout] = {}

    @cached_property
    def found(self) -> FoundLinks:
        signature = self.model.signature
        defaults = signature.feedable.keys() - signature.inputs.keys()
        graph, operators = self.model.limits.graph, self.model.original.operators()
        return find_links(graph, signature.feedable, signature.outputs, defaults, operators)

    def layout(self, links: Mapping[str, str] | None = None) -> StateLayout:
        """Raises InputError for links that are wrong, or that cannot be found for certain."""
        links = self._certain_links() if links is None else links
        self._check(links)
        if (key := tuple(links.items())) not in self._layouts:
            signature = self.model.signature
            inputs = signature.inputs | {name: signature.feedable[name] for name in links.values()}
            graph, operators = self.model.limits.graph, self.model.original.operators()
            self._layouts[key] = describe_state(graph, inputs, signature.outputs, links, operators)
        return self._layouts[key]

    def _certain_links(self) -> Mapping[str, str]:
        if doubts := self.found.doubts[:_MOST_DOUBTS_SHOWN]:
            raise InputError(f"The model's state is in doubt. {' '.join(doubts)} {_HOW_TO_LINK}")
        if not self.found.inputs:
            raise InputError(f"No output of the model seems to be fed back to it. {_HOW_TO_LINK}")
        if guessed := self.found.guessed:
            raise InputError(
                f"Only shapes suggest that {format_names(guessed)} is fed back, and a model with "
                f"no state can look the same. If it is, call stateful(links={self.found.inputs})."
            )
        return self.found.inputs

    def _check(self, links: object) -> None:
        if not (isinstance(links, Mapping) and links):
            raise InputError(f"links is a dict from outputs to inputs, not {links!r:.60}.")
        inputs, outputs = self.model.signature.feedable, self.model.signature.outputs
        sources: dict[str, str] = {}
        for output, name in links.items():
            if output not in outputs:
                advice = "It goes from outputs to inputs." if output in inputs else ""
                advice = advice or suggest(output, outputs)
                raise InputError(f"links: the model has no output {output!r}. {advice}")
            if not isinstance(name, str) or name not in inputs:
                raise InputError(f"links: the model has no input {name!r}. {suggest(name, inputs)}")
            if sources.setdefault(name, output) != output:
                raise InputError(
                    f"links: both {sources[name]!r} and {output!r} lead to {name!r}. Keep one."
                )
            if not (is_numeric_tensor(inputs[name]) and is_numeric_tensor(outputs[output])):
                raise InputError(f"{name!r} is {inputs[name]}, and state is tensors of numbers.")
            if not may_continue(outputs[output], inputs[name]):
                raise InputError(
                    f"links: output {output!r} is {outputs[output]}, so it cannot be fed as "
                    f"{name!r}, which is {inputs[name]}."
                )
