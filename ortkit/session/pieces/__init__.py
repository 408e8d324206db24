"""Models that the runtime does not run as a whole: an SDK, the CPU or Python takes some nodes.

`lanes` says who runs each node, and `building` cuts the graph and loads each piece. `compiled` runs
a graph on a provider's own SDK, and `kernel` runs one node in Python. `staged` makes the whole look
like any other loaded model.
"""

from ortkit.session.pieces.building import load

__all__ = ["load"]
