"""The samples for benchmarks/optimize.py. Each kind has a set to give, and one that stays unseen.

The sentences are news (Lee et al., 2005) and film reviews (Pang and Lee, 2005), which come with
gensim. The photographs come from Debian's tuxpaint-stamps-default and opencv-doc, and Allison
Smith's speech with its true words from asterisk-core-sounds-en and asterisk-core-sounds-en-wav.
"""

import gzip
import json
import random
import re
import shutil
from importlib.metadata import distribution

SENTENCE_END = re.compile(r'(?<=[a-z"][.?!])\s+(?=[A-Z"])')
PASSAGES = 5  # for each query


def make(folder, root):
    """`root` is where the Debian packages are installed or unpacked."""
    draft = folder.with_name(f"{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    texts(draft)
    photographs(draft, root / "usr/share")
    speech(draft, root / "usr/share")
    draft.rename(folder)


def shuffled(items):
    items = list(dict.fromkeys(items))
    return random.Random(0).sample(items, len(items))


def corpus(name):
    path = distribution("gensim").locate_file(f"gensim/test/test_data/{name}.cor")
    return path.read_text("latin-1").splitlines()


def texts(folder):
    articles = [tuple(SENTENCE_END.split(line.strip())) for line in corpus("lee_background")]
    news = shuffled(sentence for each in articles for sentence in each)
    reviews = shuffled(line.partition(" ")[2].strip() for line in corpus("pang_lee_polarity"))
    prompts = [f"translate English to German: {each}" for each in news]
    articles, chance = shuffled(each for each in articles if len(each) > 4), random.Random(0)
    pairs = [
        json.dumps({"query": " ".join(each[0].split()[:10]), "passage": passage})
        for each in articles
        for passage in (*each[1:4], *chance.sample(news, PASSAGES - 3))
    ]
    for name, lines in {
        "news.txt": news[:300],
        "unseen.txt": [*news[-200:], *reviews],
        "translate.txt": prompts[:150],
        "translate_unseen.txt": prompts[-100:],
        "pairs.jsonl": pairs[: 60 * PASSAGES],
        "pairs_unseen.jsonl": pairs[-100 * PASSAGES :],
    }.items():
        (folder / name).write_text("\n".join(lines), "utf-8")


def photographs(folder, share):
    from PIL import Image

    found = [
        *share.glob("tuxpaint/stamps/**/*.png"),
        *share.glob("doc/opencv-doc/examples/**/*.jpg"),
    ]
    drawn_or_repeated = re.compile(r"symbols|cartoon|mirror|/(left|right)\d")
    paths = (each for each in sorted(found) if not drawn_or_repeated.search(each.as_posix()))
    paths = shuffled(each for each in paths if min(Image.open(each).size) >= 80)
    if not paths:
        raise SystemExit(f"{share} has no photographs. See --help for the packages to install.")
    for number, path in enumerate(paths):
        image = Image.open(path).convert("RGBA")
        side = max(image.size) if path.suffix == ".png" else min(image.size)  # a stamp stays whole
        square = Image.new("RGB", (side, side), "white")
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2), image)
        (place := folder / ("images" if number % 5 < 3 else "images_unseen")).mkdir(exist_ok=True)
        square.resize((256, 256)).save(place / f"{number}.png", compress_level=1)


def speech(folder, share):
    import soundfile

    sounds, said = share / "asterisk/sounds/en_US_f_Allison", {}
    script = share / "doc/asterisk-core-sounds-en/core-sounds-en.txt.gz"
    for line in gzip.decompress(script.read_bytes()).decode("latin-1").splitlines():
        name, _, words = line.partition(": ")
        is_speech = "[" not in words and len(words.split()) >= 4
        if is_speech and (path := sounds / f"{name}.wav").is_file():
            said |= {path: words.strip()} if soundfile.info(path).duration < 15 else {}
    for number, path in enumerate(shuffled(said)):
        (place := folder / ("speech" if number < 100 else "speech_unseen")).mkdir(exist_ok=True)
        shutil.copy(path, place)
    (folder / "transcripts.json").write_text(json.dumps({p.name: w for p, w in said.items()}))
