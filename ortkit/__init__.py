"""Run and benchmark ONNX models."""

__version__ = "0.1.0"
