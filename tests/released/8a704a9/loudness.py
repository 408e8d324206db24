"""Run a model that uses Frames. Nothing here imports the plugin: ortkit finds it."""

import numpy as np
import onnx.parser

import ortkit

MODEL = """
<ir_version: 9, opset_import: ["" : 17, "com.example" : 1]>
loudness (float[batch, samples] sound) => (float[batch, ?] peaks) {
    level = Abs(sound)
    frames = com.example.Frames<size = 400>(level)
    peaks = ReduceMax<axes = [2], keepdims = 0>(frames)
}
"""

model = onnx.parser.parse_model(MODEL)
with ortkit.Engine() as engine:
    print("peaks:", engine.infer_shapes(model)["peaks"])
    session = engine.session(model)
    print("nodes:", session.placement())
    fading = np.arange(-1000, 0, dtype=np.float32)[None]
    print("result:", session.run({"sound": fading})["peaks"].tolist())
