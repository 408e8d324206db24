"""ortkit's fast paths on a GPU, against the default bare runtime there and beside PyTorch.

Host arrays go in and come out on every side. $MINILM and $RESNET can name local models.
`--provider webgpu --small` runs the same code on small models, and judges no figure.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from harness import MINILM, Targets, in_turn, median_ratio

import graphs
import ortkit
from ortkit.model.source import locate
from ortkit.optimize import optimize
from ortkit.session import replayed_runs

ROWS, TOKENS = "batch_size", "sequence_length"
CALLERS = 64
SMALL_VOCABULARY = 50
LINK_BYTES = 64 * 2**20


class Bench:
    def __init__(self, provider, small, folder):
        self.provider, self.small, self.folder = provider, small, Path(folder)
        self.engine, self.targets = ortkit.Engine(), Targets()
        self.rng = np.random.default_rng(0)
        self.rounds = 2 if small else 11
        self.engine.device(provider)  # loads the provider's libraries, for the bare runtime too

    @cached_property
    def encoder(self):
        if self.small:
            return graphs.save(small_encoder(), self.folder / "encoder.onnx")
        return locate(os.environ.get("MINILM", MINILM)).path

    def bare(self, model):
        import onnxruntime

        settings, providers = onnxruntime.SessionOptions(), ["CUDAExecutionProvider"]
        if self.provider == "webgpu":
            devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name.startswith("WebGpu")]
            settings.add_provider_for_devices(devices[:1], {})
            providers = None
        session = onnxruntime.InferenceSession(model, settings, providers, enable_fallback=0)
        assert session.get_providers()[0] != "CPUExecutionProvider"
        return lambda feeds: session.run(None, feeds)[0]

    def ours(self, model, **options):
        return self.engine.session(model, provider=self.provider, **options)

    def sentence(self, length):
        ids = self.rng.integers(1, SMALL_VOCABULARY if self.small else 30000, (1, length))
        if self.small:
            return {"input_ids": ids}
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    def optimized(self, model, samples):
        """The faster model, or the same one if `optimize` finds none."""
        output = self.folder / f"fast-{time.monotonic_ns()}.onnx"
        optimize(model, samples, output, provider=self.provider, min_cosine=0.99)
        return output if output.exists() else model

    def race(self, sides, requests, each=map):
        """Seconds per round for each side, once their answers are seen to agree."""
        calls = {name: lambda run=run: list(each(run, requests)) for name, run in sides.items()}
        expected = calls["bare"]()
        for name in sides.keys() - {"bare", "PyTorch"}:
            for got, wanted in zip(calls[name](), expected, strict=True):
                got = next(iter(got.values())).ravel()
                assert got @ wanted.ravel() > 0.98 * np.linalg.norm(got) * np.linalg.norm(wanted)
        return in_turn(calls, rounds=self.rounds)

    def replays(self, *sessions):
        count = sum(map(replayed_runs, sessions))
        note = sessions[0].unapplied.get("capture_graph") or f"{count:,} replays"
        assert count or not self.small, note
        return note

    def report(self, work, seconds, side, target, note=""):
        if self.small:
            print(f"{work}: its code ran. {note}")
            return
        speed = {name: median_ratio(seconds["bare"], each) for name, each in seconds.items()}
        peer = f"PyTorch {speed['PyTorch']:.2f}x" if "PyTorch" in speed else ""
        bare = f"bare {statistics.median(seconds['bare']) * 1000:.1f} ms a round"
        self.targets.at_least(
            work, speed[side], target, "; ".join(filter(None, [bare, peer, note]))
        )

    def pytorch(self, kind):
        """The same architecture with random weights, which take as long as trained ones."""
        try:
            return {} if self.small else {"PyTorch": self._pytorch_model(kind)}
        except Exception as error:  # it is only for comparison, so ortkit's figure goes on
            print(f"PyTorch is left out: {error!r}")
            return {}

    def _pytorch_model(self, kind):
        import torch
        import transformers

        if kind == "bert":
            sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
            model = transformers.BertModel(transformers.BertConfig(**sizes))
        else:
            config = transformers.ResNetConfig(num_labels=1000)
            model = transformers.ResNetForImageClassification(config)
        model = model.cuda().eval()

        @torch.inference_mode()
        def run(feeds):
            return (
                model(**{n: torch.from_numpy(a).cuda() for n, a in feeds.items()})[0].cpu().numpy()
            )

        return run


def small_encoder():
    """It has no shape arithmetic, which WebGPU leaves to the CPU and then cannot capture."""
    ids = graphs.tensor("input_ids", [ROWS, TOKENS], np.int64)
    nodes = [graphs.node("Gather", ["table", "input_ids"], ["t"])]
    nodes += [graphs.node("MatMul", ["t", "w"], ["y"])]
    rng = np.random.default_rng(0)
    shapes = {"table": (SMALL_VOCABULARY, 8), "w": (8, 8)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return graphs.model(nodes, [ids], [graphs.tensor("y", [ROWS, TOKENS, 8])], weights)


def small_convolutions():
    x, y = graphs.tensor("pixel_values", ["n", 3, 8, 8]), graphs.tensor("y", ["n", 4, 6, 6])
    nodes = [graphs.node("Conv", ["pixel_values", "w"], ["t"]), graphs.node("Relu", ["t"], ["y"])]
    return graphs.model(nodes, [x], [y], {"w": np.full((4, 3, 3, 3), 0.1, np.float32)})


def export_resnet(path):
    import torch
    import transformers

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    axes = {"pixel_values": {0: ROWS}, "logits": {0: ROWS}}
    image = torch.zeros(1, 3, 224, 224)
    torch.onnx.export(model, (image,), path, dynamic_axes=axes, dynamo=False, **names)
    return path


def one_caller(bench, side="replayed", target=2):
    requests = [bench.sentence(16) for _ in range(8 if bench.small else 100)]
    model = bench.optimized(bench.encoder, requests) if side == "optimized" else bench.encoder
    session = bench.ours(model, capture_graph="all")
    sides = {"bare": bench.bare(bench.encoder), side: session.run}
    seconds = bench.race(sides | bench.pytorch("bert"), requests)
    bench.report(f"MiniLM, 16 tokens, {side}", seconds, side, target, bench.replays(session))


def one_caller_optimized(bench):
    one_caller(bench, "optimized", 4)


def many_callers(bench):
    lengths = bench.rng.lognormal(2.7, 0.6, 64 if bench.small else 2048).round().clip(4, 64)
    requests = [bench.sentence(int(length)) for length in lengths]
    buckets = {ROWS: (1, 4, 16, 32), TOKENS: (16, 32, 64)}
    batching = ortkit.Batching(max_batch=32, pad={TOKENS: 0}, buckets=buckets)
    options = {"pool_size": 2, "batching": batching, "capture_graph": "all"}
    with (
        bench.engine.pool(bench.encoder, provider=bench.provider, **options) as pool,
        ThreadPoolExecutor(CALLERS) as callers,
    ):
        pool.warmup(requests[:64])
        sides = {"bare": bench.bare(bench.encoder), "pool": pool.run}
        seconds = bench.race(sides | bench.pytorch("bert"), requests, callers.map)
        note = bench.replays(*set(pool.sessions))
    bench.report(f"MiniLM, {CALLERS} callers, through a pool", seconds, "pool", 10, note)


def images(bench):
    shape = (2, 3, 8, 8) if bench.small else (64, 3, 224, 224)
    requests = [{"pixel_values": bench.rng.standard_normal(shape, np.float32)} for _ in range(4)]
    path = bench.folder / "convolutions.onnx"
    if bench.small:
        model = graphs.save(small_convolutions(), path)
    else:
        model = locate(os.environ.get("RESNET") or export_resnet(path)).path
    fast = bench.ours(bench.optimized(model, requests), pinned=not bench.small)
    sides = {"bare": bench.bare(model), "optimized": fast.run}
    seconds = bench.race(sides | bench.pytorch("resnet"), requests)
    bench.report("ResNet-50, batch 64, optimized", seconds, "optimized", 2)


def transfers(bench):
    """The link's speed is that of PyTorch's copies between pinned and device memory."""
    import torch

    device = bench.engine.device(bench.provider)
    host, gpu = (device.empty((LINK_BYTES,), np.uint8, pinned=pinned) for pinned in (True, False))
    their_host = torch.empty(LINK_BYTES, dtype=torch.uint8, pin_memory=True)
    their_gpu = their_host.cuda()
    for way, step in (("up", 1), ("down", -1)):
        sides = {
            "bare": partial(torch.Tensor.copy_, *(their_gpu, their_host)[::step]),
            "ours": partial(ortkit.Tensor.copy_from, *(gpu, host)[::step]),
        }
        seconds = in_turn(sides, rounds=21, calls=5)
        note = f"{LINK_BYTES / statistics.median(seconds['ours']) / 1e9:.1f} GB/s"
        ratio = median_ratio(seconds["bare"], seconds["ours"])
        bench.targets.at_least(f"64 MiB {way}, pinned: share of the link", ratio, 0.9, note)


def beside_a_kernel(bench):
    import torch

    session, x = bench.ours(graphs.double()), np.ones((1, 4), np.float32)
    stream, times = torch.cuda.Stream(), []
    for _ in range(11):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(400_000_000)  # cycles: 200 ms at 2 GHz
        started = time.perf_counter()
        session.run_tensors({"x": session.device.from_host(x)})["y"].to_numpy()
        times.append((time.perf_counter() - started) * 1000)
        stream.synchronize()
    bench.targets.at_most("A small run beside a long kernel, ms", statistics.median(times), 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="names of this file's functions; by default all")
    parser.add_argument("--provider", default="cuda", choices=["cuda", "webgpu"])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--list", action="store_true", help="print the names of the rows")
    parser.add_argument(
        "--save-models", type=Path, metavar="FOLDER", help="for a later run offline"
    )
    arguments = parser.parse_args()
    if folder := arguments.save_models:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(locate(MINILM).path, folder / "minilm.onnx")
        export_resnet(folder / "resnet50.onnx")
        return
    rows = [one_caller, one_caller_optimized, many_callers, images]
    if arguments.provider == "cuda":
        rows += [transfers, beside_a_kernel]
    if arguments.list:
        print(*(row.__name__ for row in rows))
        return
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.provider, arguments.small, folder)
        for row in rows:
            if row.__name__ in (arguments.rows or [row.__name__]):
                row(bench)
    if not arguments.small:
        bench.targets.exit()


if __name__ == "__main__":
    main()
