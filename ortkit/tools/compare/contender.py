"""One side of a live comparison, which is loaded for each turn and closed after it.

So only one side has threads at any time, and none can spin while the other is timed. And what
sets one load apart from the next, such as where its weights lie in memory, averages out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ortkit._util.json_values import plain
from ortkit.bench.environment import describe_environment
from ortkit.bench.target import Target, open_target
from ortkit.engine import Engine
from ortkit.errors import OrtkitError
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.formats.bench import DeviceFacts, ModelFacts
from ortkit.report.formats.compare import Side


@dataclass(frozen=True)
class Contender:
    letter: str
    label: str
    model: ModelSource
    options: Options

    @property
    def callers_to_fill(self) -> int:
        """How many callers it takes to keep every worker busy."""
        options = self.options
        workers = max(options.pool_size, len(options.devices or ()))
        return workers * (options.batching.max_batch if options.batching else 1)

    @contextmanager
    def loaded(self, engine: Engine, callers: int) -> Iterator[Target]:
        """Any error meanwhile says which side it came from."""
        try:
            target = open_target(engine, self.model, self.options, callers)
            with target.pool or target.session:
                yield target
        except OrtkitError as error:
            error.args = (f"{self.letter} ({self.label}): {error}",)
            raise

    def describe(self, target: Target) -> Side:
        session = target.session
        return Side(
            label=self.label,
            model=ModelFacts.of(self.model),
            provider=session.provider,
            device=DeviceFacts.of(session.device),
            placement=dict(session.placement()),
            fallbacks=dict(session.fallbacks),
            options=plain(target.options),
            unapplied=dict(session.unapplied),
            environment=describe_environment(),
        )
