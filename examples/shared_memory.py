"""A worker process runs a model in place on the parent's memory, with no copy either way."""

import ctypes
import multiprocessing
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import onnx.parser

import ortkit

SHAPE, NBYTES = (2, 4), 32
MODEL = """
    <ir_version: 9, opset_import: ["" : 17]>
    negate (float[rows, 4] x) => (float[rows, 4] y) { y = Neg(x) }
"""


def work(name: str, options: ortkit.Options) -> None:
    shared = SharedMemory(name)
    address = ctypes.addressof(ctypes.c_char.from_buffer(shared.buf))
    with ortkit.Engine() as engine:
        session = engine.session(onnx.parser.parse_model(MODEL), options)
        x = session.device.from_pointer(address, SHAPE, np.float32, owner=shared)
        y = session.device.from_pointer(address + NBYTES, SHAPE, np.float32, owner=shared)
        session.bind({"x": x}, out={"y": y}).run()


if __name__ == "__main__":
    shared = SharedMemory(create=True, size=2 * NBYTES)
    try:
        shared.buf[:NBYTES] = np.arange(8, dtype=np.float32).tobytes()
        arguments = shared.name, ortkit.Options(provider="cpu", intra_threads=1)
        worker = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
        worker.start()
        worker.join()
        print(np.frombuffer(bytes(shared.buf[NBYTES : 2 * NBYTES]), np.float32))
    finally:
        shared.close()
        shared.unlink()
