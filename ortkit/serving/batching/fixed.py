"""`split` for a model whose batch is fixed: a request of any number of rows runs in chunks."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from ortkit.analysis import ModelAnalysis
from ortkit.analysis.roles import PAYLOADS
from ortkit.analysis.usage import AxisUse
from ortkit.errors import ModelError, OptionsError, RunError
from ortkit.options import Batching
from ortkit.serving.batch_key import BatchKey
from ortkit.serving.batching.chunks import Chunks
from ortkit.serving.batching.plans import prove_rows
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import Request
from ortkit.serving.snapshot import lies_on_a_device
from ortkit.session import Session, analysis_of
from ortkit.session.signature import Signature

_log = logging.getLogger(__name__)


class FixedBatcher(PoolModel):
    """Rows lie along the first axis of the inputs and of every output. Nothing is merged."""

    def __init__(self, sessions: Sequence[Session], batching: Batching) -> None:
        super().__init__(sessions)
        if batching.buckets:
            raise OptionsError("buckets needs a free batch dim, which this model lacks. Remove it.")
        self._size, self._inputs = _find_rows(analysis_of(sessions[0]), self.signature)
        self._conditions = None
        if batching.verify and self._size > 1:  # a run of one row has no others to change it
            proved = prove_rows(sessions[0], self._inputs, list(self.signature.outputs))
            if isinstance(proved, str):
                raise _refusal(f"its rows are not proved to be independent, as {proved}")
            self._conditions = proved
        _log.info("%s: requests are split to its batch of %d", self.label, self._size)

    @property
    def solo_reason(self) -> str:
        return "its batch is fixed, so requests are split but never merged"

    def prepare(self, request: Request) -> None:
        """Give a key to a request that needs splitting. Any other is left for the run to judge."""
        feeds, request.key = request.feeds, None
        self.signature.check_names(feeds)
        if any(map(lies_on_a_device, feeds.values())):
            return
        arrays = {
            name: self.reader.buffer(f"Input {name!r}", value).read()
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
        names = self.signature.select(request.outputs)
        request.feeds, request.key = arrays, BatchKey(None, names, counts.pop())

    def serve(self, requests: Sequence[Request], session: Session) -> None:
        if chunks := self.chunks_of(requests[0]):
            chunks.start(requests[0], session)
        super().serve(requests, session)

    def chunks_of(self, request: Request) -> Chunks | None:
        """For a prepared request that is to be split, and has not been yet."""
        if not (key := request.key) or request.add_chunk:
            return None
        axes = {name: 0 for name in self._inputs if len(request.feeds[name]) == key.rows}
        return Chunks(request, axes, self._size, _unjoinable, fills=True)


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


def _refusal(reason: str) -> ModelError:
    return ModelError(
        f"Requests for this model cannot be split: {reason}. Leave batching out, or export the "
        "model with a free batch dim on its inputs and outputs."
    )


def _unjoinable(fault: str) -> RunError:
    return RunError(f"This request cannot be split: {fault}. Send as many rows as the model takes.")
