"""What a graph needs of its inputs: the batch axis, their roles, their dims and their limits.

Start from `ModelAnalysis`. Importing this package imports onnx.
"""

from ortkit.analysis.model import ModelAnalysis

__all__ = ["ModelAnalysis"]
