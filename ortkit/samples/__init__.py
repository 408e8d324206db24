"""Valid inputs for a model, from the model alone or completed from what the user gave.

`ortkit.analysis` says what each input and free dim is for, `plan` turns a choice of sizes into
arrays, and `search` tries choices until the model accepts one. `sets` reads --inputs with
`readers`, and `traffic` turns all the input flags into the requests that a command runs.
"""

from ortkit.samples.flags import InputFlags
from ortkit.samples.search import find_workload
from ortkit.samples.traffic import Mix, find_mix
from ortkit.samples.workload import InputNote, NotApplicable, Workload

__all__ = [
    "InputFlags",
    "InputNote",
    "Mix",
    "NotApplicable",
    "Workload",
    "find_mix",
    "find_workload",
]
