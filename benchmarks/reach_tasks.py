"""The rows of benchmarks/optimize.py: how each model is used, and the measure of its task.

A task's methods take `models`, which has a function from feeds to outputs for each file's stem.
Such a function ignores feeds that its model does not take.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from reach_data import PASSAGES

import ortkit
from ortkit.model.source import locate
from ortkit.optimize.decoding import Generation
from ortkit.samples.companions import read_companion
from ortkit.samples.sets import read_samples
from ortkit.session import analysis_of

NEW_TOKENS, TOP = 64, 64


@dataclass
class Task:
    """One model with one output, which takes each sample in one run."""

    title: str
    model: Path | str
    given: Path
    unseen: Path
    speed: float
    """The speed-up to reach."""
    timed: int
    """How many samples a round of the race takes."""
    judged: int = 1000

    stems = ("model",)
    decoders = ()
    """The stems of the models that have a cache."""
    measure, least = "", 0
    """What `quality` gives, and the least that it may be. Higher is better."""

    @cached_property
    def files(self):
        return self.files_in(self.model)

    def files_in(self, export):
        if len(self.stems) == 1:
            return {self.stems[0]: locate(export).path}
        return {stem: Path(export, f"{stem}.onnx") for stem in self.stems}

    def read(self, path, most):
        source = locate(self.model if len(self.stems) == 1 else self.files[self.stems[0]])
        with ortkit.Engine() as engine:
            analysis = analysis_of(engine.session(source, provider="cpu"))
        return list(read_samples(path, source, analysis).spread(most))

    @cached_property
    def samples(self):
        return self.read(self.unseen, self.judged)

    def output(self, models, feeds):
        return next(iter(models["model"](feeds).values()))[0]

    def answers(self, models, original):
        """For each unseen sample, what `quality` needs. `original` is None for float32 itself."""
        return [self.output(models, each.feeds) for each in self.samples]

    def work(self, models, original):
        """One round of the race."""
        for each in self.samples[:: len(self.samples) // self.timed][: self.timed]:
            self.output(models, each.feeds)

    def quality(self, old, new):
        """The figure for `measure`, and a note."""
        raise NotImplementedError

    def other_targets(self, targets, old, new):
        pass


class Embedding(Task):
    measure, least = "worst token's cosine", 0.98

    def quality(self, old, new):
        a, b = np.concatenate(old), np.concatenate(new)
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return float(cosines.min()), ""


class Reranking(Task):
    measure, least = "same best passage", 0.98

    def quality(self, old, new):
        a, b = (np.reshape(each, (-1, PASSAGES)).argmax(1) for each in (old, new))
        return float(np.mean(a == b)), ""


class Tagging(Task):
    measure, least = "same entity tag", 0.98

    def quality(self, old, new):
        a, b = (np.concatenate(each).argmax(1) for each in (old, new))
        outside = read_companion(locate(self.model), "config.json")["label2id"]["O"]
        return float(np.mean((a == b)[(a != outside) | (b != outside)])), ""


def probabilities(logits):
    shares = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return shares / shares.sum(-1, keepdims=True)


def likeliest(logits):
    """Each row's best classes, from the first down, and their probabilities."""
    shares = probabilities(np.atleast_2d(logits))
    top = np.argpartition(-shares, TOP)[:, :TOP]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(shares, top, 1)), 1)
    return {"classes": top, "shares": np.take_along_axis(shares, top, 1)}


class Classifying(Task):
    measure, least = "accuracy kept", 0.99

    def answers(self, models, original):
        return [likeliest(self.output(models, each.feeds)) for each in self.samples]

    def quality(self, old, new):
        """A pick that is not among the original's likeliest keeps nothing."""
        classes, shares = (np.concatenate([e[key] for e in old]) for key in ("classes", "shares"))
        is_picked = classes == np.concatenate([each["classes"][:, :1] for each in new])
        kept = shares[is_picked].sum() / shares[:, 0].sum()
        return float(kept), f"{is_picked[:, 0].mean():.1%} the same"


def as_past(outputs):
    return {name.replace("present", "past_key_values"): each for name, each in outputs.items()}


class Writing(Classifying):
    decoders = ("model",)

    def answers(self, models, original):
        found = []
        for each in self.samples:
            logits, following = self.output(models, each.feeds), each.feeds["input_ids"][0, 1:]
            losses = -np.log(probabilities(logits)[range(len(following)), following])
            found.append(likeliest(logits) | {"losses": losses})
        return found

    def work(self, models, original):
        feeds = self.samples[0].feeds
        for _ in range(NEW_TOKENS):
            outputs, length = models["model"](feeds), feeds["attention_mask"].shape[1]
            feeds = as_past(outputs) | {
                "input_ids": outputs["logits"][:, -1:].argmax(-1),
                "position_ids": np.int64([[length]]),
                "attention_mask": np.ones((1, length + 1), np.int64),
            }

    def perplexity(self, answers):
        return float(np.exp(np.concatenate([each["losses"] for each in answers]).mean()))

    def quality(self, old, new):
        return super().quality(old, new)[0], f"perplexity {self.perplexity(new):.1f}"

    def other_targets(self, targets, old, new):
        rise = 100 * (self.perplexity(new) / self.perplexity(old) - 1)
        targets.at_most("  rise in perplexity, %", rise, 2)


class Translating(Classifying):
    stems = ("encoder_model", "decoder_model", "decoder_with_past_model")
    decoders = stems[1:]
    measure = "kept at each step"

    @cached_property
    def rules(self):
        source, names = locate(self.files[self.stems[0]]), ("config", "generation_config")
        return Generation(*(read_companion(source, f"{name}.json") for name in names))

    def decode(self, models, feeds, following=None):
        """The tokens, and the scores of each step. It is greedy, unless it is `following` some."""
        encoder, first, later = (models[stem] for stem in self.stems)
        known = {"encoder_hidden_states": encoder(feeds)["last_hidden_state"]}
        known["encoder_attention_mask"] = feeds.get("attention_mask")
        tokens, scores = [self.rules.start], []
        while not self.rules.is_finished(tokens):
            outputs = (later if scores else first)(known | {"input_ids": np.int64([tokens[-1:]])})
            known |= as_past(outputs)
            scores.append(outputs["logits"][0, -1])
            place = len(tokens)
            tokens.append(following[place] if following else self.rules.choose(scores[-1], place))
        return tokens, scores

    def answers(self, models, original):
        found = []
        for number, each in enumerate(self.samples):
            tokens, scores = self.decode(
                models, each.feeds, original and original[number]["tokens"]
            )
            found.append(likeliest(np.array(scores)) | {"tokens": tokens})
        return found

    def work(self, models, original):
        """Every side follows the original's tokens, so that a ruined text saves no time."""
        for sample, answer in list(zip(self.samples, original, strict=True))[: self.timed]:
            self.decode(models, sample.feeds, answer["tokens"])


def words(text):
    return re.sub(r"[^a-z0-9 ]", "", re.sub(r"[\s.-]", " ", text.lower())).split()


def edit_distance(one, other):
    row = list(range(len(other) + 1))
    for count, word in enumerate(one, 1):
        before, row = row, [count]
        for place, said in enumerate(other):
            row.append(min(row[-1] + 1, before[place + 1] + 1, before[place] + (word != said)))
    return row[-1]


class Recognising(Task):
    """A CTC model, which scores a letter or a blank in each frame."""

    measure, least = "points of word error rate gained", -1

    def answers(self, models, original):
        return [self.output(models, each.feeds).argmax(1) for each in self.samples]

    def texts(self, answers):
        vocabulary = read_companion(locate(self.model), "vocab.json")
        letters = {n: e.replace("|", " ") * (len(e) == 1) for e, n in vocabulary.items()}
        return ("".join(letters[pick] for pick, _ in groupby(each)) for each in answers)

    def error_rate(self, answers):
        transcripts = json.loads(self.unseen.with_name("transcripts.json").read_text())
        said = [words(transcripts[each.label]) for each in self.samples]
        heard = map(words, self.texts(answers))
        return 100 * sum(map(edit_distance, said, heard)) / sum(map(len, said))

    def quality(self, old, new):
        return self.error_rate(old) - self.error_rate(new), f"rate {self.error_rate(new):.1f}%"


class Transcribing(Recognising, Translating):
    def answers(self, models, original):
        return [{"tokens": self.decode(models, each.feeds)[0]} for each in self.samples]

    def texts(self, answers):
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(str(self.model / "tokenizer.json"))
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        return (tokenizer.decode(e["tokens"], skip_special_tokens=True) for e in answers)


def tasks(exports, data, minilm):
    text, images = (
        (data / "news.txt", data / "unseen.txt"),
        (data / "images", data / "images_unseen"),
    )
    pairs = data / "pairs.jsonl", data / "pairs_unseen.jsonl"
    prompts = data / "translate.txt", data / "translate_unseen.txt"
    sounds = data / "speech", data / "speech_unseen"
    return {
        "minilm": Embedding("MiniLM", minilm, *text, 2.3, 64),
        "reranker": Reranking("ms-marco-MiniLM", exports / "reranker", *pairs, 2.3, 40),
        "ner": Tagging("bert-base-NER", exports / "ner", *text, 2.8, 12),
        "resnet": Classifying("ResNet-50", exports / "resnet", *images, 2.6, 8),
        "vit": Classifying("ViT", exports / "vit", *images, 2.0, 3),
        "distilgpt2": Writing("distilgpt2, decoding", exports / "distilgpt2", *text, 2.5, 1, 150),
        "t5": Translating("t5-small, translations", exports / "t5", *prompts, 1.9, 3, 100),
        "whisper": Transcribing(
            "whisper-tiny, transcripts", exports / "whisper", *sounds, 1.5, 3, 100
        ),
        "wav2vec2": Recognising("wav2vec2-base", exports / "wav2vec2", *sounds, 1.5, 3, 100),
    }
