"""Embeds a Parquet file of sentences on a local Ray, and writes the vectors as Parquet.

    pip install ".[cpu,hub,ray]" "tokenizers>=1"
    python examples/ray_parquet.py

Ray probes outside addresses as it starts. docs/ray.md shows how to keep it on loopback.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import ray

import minilm
import ortkit.ray


class Embedder(ortkit.ray.Predictor):
    """Predictor, with a step before it and one after."""

    def __init__(self, model, tokenizer):
        super().__init__(model)
        self.tokenizer = tokenizer

    def __call__(self, batch):
        feeds = minilm.tokenize(self.tokenizer, batch["text"])
        return {**batch, "embedding": minilm.vectors(feeds, super().__call__(feeds))}


def embed(source, target):
    model = ortkit.ray.put(minilm.MODEL)  # only the driver downloads it
    ray.data.read_parquet(str(source)).map_batches(
        Embedder,
        fn_constructor_args=(model, minilm.load_tokenizer()),
        batch_size=16,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
    ).write_parquet(str(target))


def show_the_closest_pair(folder):
    table = pyarrow.parquet.read_table(folder)
    texts, vectors = table["text"].to_pylist(), np.array(table["embedding"].to_pylist())
    print(f"Wrote {len(texts)} vectors of {vectors.shape[1]} numbers. The closest pair:")
    cosines = np.triu(vectors @ vectors.T, 1)
    for row in np.unravel_index(cosines.argmax(), cosines.shape):
        print(f"  {texts[row]}")


def main():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Two CPUs are for the actors, and one is left for reading and writing.
    ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=256 << 20)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "sentences.parquet"), Path(folder, "embeddings")
        pyarrow.parquet.write_table(pyarrow.table({"text": minilm.sentences()}), source)
        embed(source, target)
        show_the_closest_pair(target)


if __name__ == "__main__":
    main()
