"""Shape inference. What is exported here loads without onnx; `graph` and `custom` need it."""

from ortkit.shapes.context import ShapeContext
from ortkit.shapes.formula import Formula
from ortkit.shapes.operators import Operator, Operators
from ortkit.shapes.results import Edge, Shapes, Stop

__all__ = ["Edge", "Formula", "Operator", "Operators", "ShapeContext", "Shapes", "Stop"]
