# first_output.py
from ortkit.bench.scenarios import Case, Finding, Outcome, Scenario
from ortkit.plugin import hookimpl


def run(context):
    session, feeds = context.session, context.feeds()
    name = next(iter(session.outputs))
    everything, first = context.measure(
        [
            Case("all", 1, lambda: session.run(feeds)),
            Case("first", 1, lambda: session.run(feeds, [name])),
        ]
    )
    speedup = everything.p50_ms / first.p50_ms
    summary = f"Asking only for {name!r} has {speedup:.2f}x the speed."
    return Outcome([everything, first], [Finding("first-output", summary, {"speedup": speedup})])


@hookimpl
def ortkit_scenarios():
    return [Scenario("first-output", run)]
