"""Putting arrays before the judge, as if they were a model's answers."""

import numpy as np

from ortkit.measure.judge import Answer, Judge, Standard, describe_outputs
from ortkit.measure.limits import Limits
from ortkit.memory.spec import TensorSpec


class Trial:
    """`a` and `b` have an array for each output, whose rows are the samples."""

    def __init__(self, a, b, graph=None, config=None, padding=(), inputs=None):
        def sample(arrays, index):
            return {name: np.asarray(each[index])[None] for name, each in arrays.items()}

        count = len(next(iter(a.values())))
        specs = {name: TensorSpec(shape=None, dtype=np.dtype("f")) for name in a}
        self.judge = Judge(describe_outputs(inputs or {}, specs, graph, config), Standard())
        self.judge.study(Answer(sample(a, index), padding) for index in range(count))
        self.summary = self.judge.summary()
        for index in range(count):
            self.summary.add(f"row {index}", sample(a, index), sample(b, index), padding)
        self.output = next(iter(self.summary.outputs.values()))

    def failures(self, *, defaults=False, for_new_data=False, **limits):
        judge = self.judge.holding_to(Standard(Limits(**limits), has_defaults=defaults))
        return " ".join(judge.failures(self.summary, for_new_data=for_new_data))


def trial(a, b, name="y", **keywords):
    return Trial({name: a}, {name: b}, **keywords)
