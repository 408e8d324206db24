"""What ortkit adds to a run on a provider that has its own SDK.

    python benchmarks/sdk.py

The SDK here is the bare runtime, which is as quick as a real one and needs no other package.
"""

from functools import partial

import numpy as np
from harness import MINILM, Targets, in_turn, median_ratio

import ortkit
from ortkit.plugin import ProviderInfo, hookimpl


class BareRuntime:
    @hookimpl
    def ortkit_provider_info(self):
        return ProviderInfo(name="sdk", api_version=1, concurrency="session")

    @hookimpl
    def ortkit_compile(self, options, model):
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = options.intra_threads
        session, names = onnxruntime.InferenceSession(model.source, settings), list(model.outputs)
        self.direct = partial(session.run, None)
        return lambda feeds: dict(zip(names, self.direct(feeds), strict=True))


def main():
    targets, sdk = Targets(), BareRuntime()
    session = ortkit.Engine({"sdk": sdk}).session(MINILM, provider="sdk", intra_threads=1)
    for length in (18, 128):
        feeds = {name: np.ones((1, length), np.int64) for name in session.inputs}
        sides = {"ortkit": partial(session.run, feeds), "direct": partial(sdk.direct, feeds)}
        seconds = in_turn(sides, rounds=100, calls=3)
        ratio = median_ratio(seconds["ortkit"], seconds["direct"])
        targets.at_most(f"MiniLM, {length} tokens, against the SDK itself", ratio, 1.03)
    targets.exit()


if __name__ == "__main__":
    main()
