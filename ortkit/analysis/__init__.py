"""What a graph usage: its batch axis, the roles of its inputs and dims, and their limits.

Start from `ModelAnalysis`. Importing this package imports onnx.
"""

from ortkit.analysis.model import ModelAnalysis

__all__ = ["ModelAnalysis"]
