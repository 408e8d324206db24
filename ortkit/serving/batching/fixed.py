"""`split` for a model whose batch is fixed: a request of any number of rows runs in chunks."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence

from ortkit._util.text import printable
from ortkit.accuracy.tolerance import Tolerance
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.coupling.conditions import Conditions
from ortkit.analysis.roles import PAYLOADS
from ortkit.analysis.usage import AxisUse
from ortkit.errors import ModelError, OptionsError, RunError
from ortkit.model.source import ModelSource
from ortkit.options import Batching
from ortkit.serving.batch_key import BatchKey
from ortkit.serving.batching.chunks import Chunks
from ortkit.serving.batching.plans import prove_rows
from ortkit.serving.request import Request, serve_alone
from ortkit.serving.snapshot import lies_on_a_device
from ortkit.session import Session, analysis_of, model_of
from ortkit.session.signature import Signature

_log = logging.getLogger(__name__)


class FixedBatcher:
    """Rows lie along the first axis of the inputs and of every output. Nothing is merged."""

    grouping = None
    solo_reason = "its batch is fixed, so requests are split but never merged"

    def __init__(self, batching: Batching, session: Session) -> None:
        source, analysis = model_of(session).original.source, analysis_of(session)
        if batching.buckets:
            raise OptionsError("buckets needs a free batch dim, which this model lacks. Remove it.")
        self._reader, self._signature = model_of(session).reader, model_of(session).signature
        self._size, self._inputs = _find_rows(analysis, self._signature)
        tolerance = Tolerance(batching.tolerance).at(analysis.precision)
        self._tolerance = tolerance if batching.verify else None
        # A run of one row has no others that could change it.
        needs_proof = batching.verify and self._size > 1
        self._conditions = _prove(source, self._signature, self._inputs) if needs_proof else None
        _log.info("%s: requests are split to its batch of %d", printable(source.label), self._size)

    def prepare(self, request: Request) -> None:
        """Give a key to a request that needs splitting. Any other is left for the run to judge."""
        feeds, request.key = request.feeds, None
        self._signature.check_names(feeds)
        if any(map(lies_on_a_device, feeds.values())):
            return
        arrays = {
            name: self._reader.buffer(f"Input {name!r}", value).read()
            for name, value in feeds.items()
            if value is not None
        }
        counts = {len(arrays[name]) if arrays[name].ndim else 0 for name in self._inputs}
        if self._size == 1:
            counts.discard(1)  # such an input goes with every row
        if len(counts) != 1 or counts & {0, self._size}:
            return
        if self._conditions and (reason := self._conditions.unmet(arrays)):
            raise _unjoinable(reason)
        names = self._signature.select(request.outputs)
        request.feeds, request.key = arrays, BatchKey(None, names, counts.pop())

    def serve(self, requests: Sequence[Request], session: Session) -> None:
        (request,) = requests
        if chunks := self.chunks_of(request):
            chunks.start(request, session)
        if (answer := serve_alone(request, session)) is not None:
            request.answer(answer)

    def chunks_of(self, request: Request) -> Chunks | None:
        """For a prepared request that is to be split, and has not been yet."""
        if not (key := request.key) or request.add_chunk:
            return None
        axes = {name: 0 for name in self._inputs if len(request.feeds[name]) == key.rows}
        return Chunks(request, axes, self._size, self._tolerance, _unjoinable, fills=True)


def _find_rows(analysis: ModelAnalysis, signature: Signature) -> tuple[int, list[str]]:
    """The size of the batch, and the inputs that lead with it."""
    leading = {}
    for each in sorted(analysis.signature.inputs, key=lambda each: each.role not in PAYLOADS):
        layout = each.port.usage.layout
        is_batch = 0 not in layout.time_axes and layout.uses.get(0, AxisUse.BATCH) is AxisUse.BATCH
        if each.axes and is_batch and each.axes[0] == each.fixed_batch:
            leading[each.name] = each.fixed_batch
        elif each.role in PAYLOADS and not leading:
            break
    if not (size := next(iter(leading.values()), 0)):
        raise _refusal("its main input does not lead with a batch dim")
    for name, spec in signature.outputs.items():
        shape = spec.shape if spec.kind == "tensor" else None
        if shape is not None and (not shape or (isinstance(shape[0], int) and shape[0] != size)):
            raise _refusal(f"its output {name!r} is {spec}, which does not lead with {size} rows")
    return size, [name for name in leading if leading[name] == size and name in signature.required]


def _prove(source: ModelSource, signature: Signature, inputs: Collection[str]) -> Conditions:
    """What a request must meet for its rows to be independent, were the batch dim free."""
    proved = prove_rows(source, signature, inputs, list(signature.outputs))
    if isinstance(proved, str):
        raise _refusal(f"its rows are not proved to be independent, as {proved}")
    return proved


def _refusal(reason: str) -> ModelError:
    return ModelError(
        f"Requests for this model cannot be split: {reason}. Leave batching out, or export the "
        "model with a free batch dim on its inputs and outputs."
    )


def _unjoinable(fault: str) -> RunError:
    return RunError(f"This request cannot be split: {fault}. Send as many rows as the model takes.")
