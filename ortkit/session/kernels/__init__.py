"""Sessions in which some nodes run as Python kernels.

The graph is cut around those nodes, and each piece is loaded as a model of its own. `building`
does that, `kernel` runs one node, and `staged` makes the whole look like any other loaded model.
"""

from ortkit.session.kernels.building import load

__all__ = ["load"]
