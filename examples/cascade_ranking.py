"""Ranks sentences for a question. MiniLM skims how each one starts, then reads the best in full.

pip install ".[cpu,hub]" "tokenizers>=1"
python examples/cascade_ranking.py ["a question of your own"]
"""

import sys

import numpy as np

import minilm
import ortkit

SKIMMED_TOKENS, KEEP, SHOWN = 8, 12, 3


def main(question):
    tokenizer, sentences = minilm.load_tokenizer(), minilm.sentences()
    with ortkit.Engine() as engine:
        session = engine.session(minilm.MODEL)

        def embed(feeds):
            return minilm.vectors(feeds, session.run(feeds))

        [query] = embed(minilm.tokenize(tokenizer, [question]))

        def read(feeds):
            return embed(feeds) @ query

        def skim(feeds):
            return read({name: rows[:, :SKIMMED_TOKENS] for name, rows in feeds.items()})

        candidates = minilm.tokenize(tokenizer, sentences)
        ranking = ortkit.Cascade(skim, read, keep=KEEP).rank(candidates)
        best = np.argsort(-read(candidates))[:SHOWN]  # only to see what skimming missed

    print(question)
    for index, score in zip(ranking.indices[:SHOWN], ranking.scores, strict=False):
        print(f"  {score:.2f}  {sentences[index]}")
    print(
        f"It read {KEEP} of {len(sentences)} sentences in full, and found "
        f"{np.isin(best, ranking.indices).sum()} of the {SHOWN} that reading all would rank first."
    )


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "How do I repair a puncture on my bike?")
