"""One model, run each of the four ways. Usage: python four_ways_to_run.py [PROVIDER]"""

import sys

import numpy as np
import onnx.parser

import ortkit

MODEL = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 17]>
    double (float[rows, 4] x) => (float[rows, 4] y) <float two = {2.0}> { y = Mul(x, two) }
""")

with ortkit.Engine() as engine:
    session = engine.session(MODEL, provider=sys.argv[1] if len(sys.argv) > 1 else "auto")
    print(f"On {session.provider}, x is {session.inputs['x']}")
    x = np.ones((2, 4), np.float32)

    print("run:", session.run({"x": x})["y"][0])

    between = session.run_tensors({"x": x})["y"]  # never leaves the device
    print("chained:", session.run({"x": between})["y"][0])

    y = np.empty_like(x)
    binding = session.bind({"x": x}, out={"y": y})
    x += 2
    binding.run()
    print("bound:", y[0])

    pad = session.scratchpad()
    for rows in (8, 3, 5):
        result = pad.run({"x": np.ones((rows, 4), np.float32)})["y"]
    print("scratchpad:", result.shape, f"in the same {pad.nbytes} bytes")
