"""Reports of all four commands, with chosen figures and with `name` wherever a model has a say."""

from dataclasses import replace

import numpy as np

from ortkit._util.json_values import plain
from ortkit.bench.stats import summarize
from ortkit.options import Options
from ortkit.report.environment import describe_environment
from ortkit.report.formats.bench import DeviceFacts, Finding, ModelFacts, Report, Skip
from ortkit.report.formats.compare import Accuracy, Comparison, Row, Side
from ortkit.report.formats.profile import Copy, NodeTime, OperatorTime, Profile
from ortkit.report.formats.tune import Candidate, Confirmation, Timings, Tuning
from ortkit.samples import InputNote
from ortkit.timing.ratio import Ratio
from ortkit.timing.rounds import Round

MARKUP = (
    """</text></svg></title><script>window.ran=1</script><img src=x onerror='window.ran=1'>"&lt;"""
)
UNUSUAL = "$\\frac$ \x1b[2J \u202e \ud800 模型 😀"


def result(samples, scenario="single", case="batch=1", path="end_to_end", items=1):
    samples = [float(sample) for sample in samples]
    return summarize(scenario, case, path, items, [Round(samples, sum(samples))])


def around(median_ms, count=200):
    return median_ms * np.random.default_rng(0).lognormal(0, 0.08, count)


def batches(sizes, shape=""):
    return tuple(
        result(around(share * (1 + size / 2)), "batch", f"batch={size} {shape}".strip(), path, size)
        for size in sizes
        for path, share in (("end_to_end", 1), ("compute", 0.8))
    )


def _common(name):
    return {
        "command": f"ortkit {name}",
        "environment": describe_environment(),
        "inputs": (InputNote(name, (1, 4), "float32", "normal noise"),),
        "guesses": (f"{name} = 1",),
        "warnings": (f"Mind {name}.",),
    }


def _session(name):
    return {
        "model": ModelFacts(name, "ab" * 32),
        "provider": "webgpu",
        "device": DeviceFacts("A GPU", software=False),
        "placement": {"webgpu": 2, "cpu": 1},
        "fallbacks": {},
        "options": plain(Options(dims={"n": 1})),
        "unapplied": {},
    }


def bench(name="model", **changes):
    report = Report(
        **_common(name),
        **_session(name),
        settings={"callers": 1},
        load_ms=20.0,
        first_run_ms=3.0,
        peak_rss_bytes=2**27,
        results=batches((1, 4, 16), name),
        findings=(Finding("scratchpad", f"{name} differs.", failed=True),),
        skipped=(Skip("coarse", f"{name} has no batch"),),
    )
    return replace(report, **changes)


def row(name, ratio):
    a, b = result(around(2)), result(around(2 * ratio.value))
    return Row(name=name, a=a, b=b, ratio=ratio, verdict=ratio.verdict)


def compare(name="model", **changes):
    side = Side(label=name, environment=describe_environment(), **_session(name))
    output = Accuracy(name=name, case=name, agreement="differs", max_error=0.25, cosine=0.98)
    report = Comparison(
        **_common(name),
        a=side,
        b=side,
        paired=True,
        measure="latency",
        confidence=0.95,
        settings={"callers": 1},
        rows=(row(name, Ratio(1.25, 1.2, 1.3)),),
        outputs=(output,),
        failures=(f"{name} is too slow.",),
    )
    return replace(report, **changes)


def timings(p50_ms):
    return Timings(
        callers=1, iterations=100, p50_ms=p50_ms, p99_ms=1.5 * p50_ms, requests_per_s=900 / p50_ms
    )


def candidate(label, status, p50_ms=None, reason=None, **options):
    measured = {"timings": timings(p50_ms), "speedup": 4 / p50_ms} if p50_ms else {}
    options = plain(Options(**options))
    return Candidate(label=label, options=options, status=status, reason=reason, **measured)


def tune(name="model", **changes):
    report = Tuning(
        **_common(name),
        model=ModelFacts(name, "ab" * 32),
        objective="latency",
        max_p99_ms=7.0,
        budget_s=60,
        candidates=(
            candidate("default", "default", 4),
            candidate("intra_threads=1", "dropped", 6, intra_threads=1),
            candidate("spin=off", "crashed", reason=f"{name} ended its process", spin=False),
            candidate(name, "kept", 3, fuse=True),
        ),
        confirmation=Confirmation(
            candidate=3,
            default=timings(4),
            challenger=timings(3.2),
            ratio=Ratio(0.8, 0.77, 0.83),
            rounds=12,
        ),
        winner=3,
        within_limit=True,
        summary=f"{name} wins.",
    )
    return replace(report, **changes)


def nodes(name, count):
    return tuple(
        NodeTime(
            name=f"{name}{index or ''}",
            inside=(),
            op_type=name,
            provider="cpu" if index == 1 else "webgpu",
            fell_back=index == 1,
            calls=1,
            ms=2 / 2**index,
            share=0.5 / 2**index,
            input_shapes=((1, 4),),
        )
        for index in range(count)
    )


def profile(name="model", **changes):
    copy = Copy(name=name, inside=(), direction="to_host", bytes=16, ms=0.1, value=name)
    report = Profile(
        **_common(name),
        **_session(name),
        settings={"callers": 1},
        dispatch_only=False,
        runs=10,
        run_ms=4.0,
        unprofiled_run_ms=3.8,
        slowdown=Ratio(1.05, 1.02, 1.08),
        accounted=0.9,
        operators=(
            OperatorTime(op_type=name, provider="webgpu", nodes=2, calls=2, ms=3, share=0.75),
            OperatorTime(op_type=name, provider="cpu", nodes=1, calls=1, ms=1, share=0.25),
        ),
        nodes=nodes(name, 3),
        copies=(replace(copy, producer=name, consumers=(name,)),),
    )
    return replace(report, **changes)


EVERY_KIND = (bench, compare, tune, profile)


def stopped(make):
    """As after Ctrl-C before anything was timed."""
    nothing = {
        bench: {"results": (), "findings": ()},
        compare: {"rows": (), "outputs": (), "failures": ()},
        tune: {"candidates": (), "confirmation": None, "winner": None, "summary": ""},
        profile: {"operators": (), "nodes": (), "copies": (), "run_ms": None, "accounted": None},
    }
    return make(stop_reason="Interrupted.", **nothing[make])
