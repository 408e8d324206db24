"""com.example.Frames: [batch, samples] to [batch, frames, size], a frame every `hop` samples."""

from numpy.lib.stride_tricks import sliding_window_view

import ortkit
from ortkit.plugin import hookimpl


def infer(ctx: ortkit.ShapeContext) -> None:
    # The dims are numbers in a run, and may be symbols before one. The arithmetic is the same.
    batch, samples = ctx.input_shape(0)
    size, hop = ctx.attribute("size"), ctx.attribute("hop")
    ctx.set_output_shape(0, (batch, (samples - size) // hop + 1, size))


def kernel(inputs, outputs, attributes) -> None:
    windows = sliding_window_view(inputs[0], attributes["size"], axis=1)
    outputs[0][...] = windows[:, :: attributes["hop"]]


@hookimpl
def ortkit_operators() -> list[ortkit.Operator]:
    return [ortkit.Operator("com.example", "Frames", infer, kernel=kernel, defaults={"hop": 160})]
