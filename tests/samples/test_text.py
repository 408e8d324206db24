"""Text, as strings and through tokenizers. .ci/versions runs this with 0.22 too."""

import csv
import json
import sys

import numpy as np
import pytest

import encoders
from graphs import tensor
from ortkit.errors import InputError
from ortkit.samples import InputFlags
from ortkit.samples.readers import text as text_reader
from tokenizer import END, FIRST_WORD, PAD, START, save_tokenizer

STRINGS = tensor("x", ["batch"], object)
W1, W2, W3 = range(FIRST_WORD + 1, FIRST_WORD + 4)


@pytest.fixture
def tokenizer(tmp_path):
    """Beside the model's folder, as on the Hub. Its own padding must be ignored."""
    pytest.importorskip("tokenizers")
    padding = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    return save_tokenizer(tmp_path / "model", padding=padding)


def bert(length="tokens"):
    names = "input_ids", "attention_mask", "token_type_ids"
    return [tensor(name, ["batch", length], np.int64) for name in names]


def rows(samples, name):
    return [sample.feeds[name].tolist()[0] for sample in samples]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.txt", "Well, déjà vu.\nNo; 2 more\n"),
        ("in.txt", "\ufeffWell, déjà vu.  \r\n\r\nNo; 2 more"),
        ("in.csv", 'text\n"Well, déjà vu."\nNo; 2 more\n'),
        ("in.csv", 'id,review,label\n1,"Well, déjà vu.",pos\n2,No; 2 more,neg\n'),
        ("in.txt", "id\ttext\tlabel\r\n1\tWell, déjà vu.\t0\r\n2\tNo; 2 more\t1\r\n"),
        ("in.txt", 'id,text\n1,"Well, déjà vu."\n2,No; 2 more\n'),
        ("in.csv", 'Review text\n"Well, déjà vu."\nNo; 2 more\n'),
        ("in.tsv", "sentence\tlabel\nWell, déjà vu.\t1\nNo; 2 more\t0\n"),
        ("in.tsv", "Well, déjà vu.\t1\nNo; 2 more\t0\n"),
        ("in.jsonl", '{"text": "Well, déjà vu.", "label": 1}\n{"text": "No; 2 more"}'),
        ("in.json", '["Well, d\\u00e9jà vu.", "No; 2 more"]'),
    ],
)
def test_strings_as_people_save_them(read, name, text):
    assert rows(read(name, text, STRINGS), "x") == ["Well, déjà vu.", "No; 2 more"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "20 °C", "5 €", "\u201cIt\u2019s so\u201d", "Größe…"])
def test_text_as_windows_saves_it(read, encoding, text):
    quoted = json.dumps(text, ensure_ascii=False)
    files = {
        "in.txt": text,
        "in.csv": f"id;text\r\n1;{text}\r\n",
        "in.json": f'{{"x": [{quoted}]}}',
    }
    for name, content in files.items():
        assert rows(read(name, content.encode(encoding), STRINGS), "x") == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_may_come_late_in_a_file(read, encoding):
    samples = read("in.txt", ("a" * 3_000_000 + "\ncafé").encode(encoding), STRINGS)
    assert rows(samples, "x")[1] == "café"
    assert ("Windows-1252" in samples.description) == (encoding == "cp1252")


def test_a_file_that_changes_encoding_is_refused(read):
    with pytest.raises(InputError, match="mixes encodings"):
        read("in.txt", ("a" + "é" * 1_000_000).encode() + b"\ncaf\xe9\n", STRINGS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("apple\npear\n", ["apple", "pear"]),
        ("text\ntext\nmore\n", ["text", "more"]),
        ("id,text\n1,one\n2,\n", ["one", ""]),
        ("first,\nsecond,1\nthird,0\n", ["first", "second", "third"]),
    ],
)
def test_no_row_of_text_is_dropped(read, text, expected):
    assert rows(read("in.csv", text, STRINGS), "x") == expected


def test_a_row_that_may_be_the_header_is_settled_by_the_flag(read):
    text = "Opinion,Product name\nThe parcel was late,Mug\n"
    with pytest.raises(InputError, match=r"'Opinion', 'Product name'.*--columns"):
        read("in.csv", text, STRINGS)
    for column, expected in (("Product name", ["Mug"]), ("2", ["Product name", "Mug"])):
        samples = read("in.csv", text, STRINGS, flags=InputFlags(columns=[column]))
        assert rows(samples, "x") == expected


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("in.jsonl", '{"query": "w1", "text": "w2"}', []),
        ("in.jsonl", '{"passage": "w2", "id": "a", "question": "w1"}', []),
        ("in.jsonl", '["w1", "w2"]', []),
        ("in.json", '[["w1", "w2"]]', []),
        ("in.json", '{"Sentence_1": "w1", "Sentence_2": "w2"}', []),
        ("in.txt", "query\tdocument\nw1\tw2\n", []),
        ("in.csv", "answer,question\nw2,w1\n", ["question", "answer"]),
        ("in.txt", "w1\tw2\n", ["1", "2"]),
    ],
)
def test_both_halves_of_a_pair_are_encoded(read, tokenizer, name, text, columns):
    samples = read(name, text, *bert(), flags=InputFlags(columns=columns))
    assert rows(samples, "input_ids") == [[START, W1, END, W2, END]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", '{"question": "w1 w2", "answer": "w3"}'),
        ("in.jsonl", '{"question": "w1 w2", "answer": 1984}'),
        ("in.jsonl", '{"keyword": "w1", "text": "w2 w3"}'),
        ("in.jsonl", '{"query": "w1", "positive": "w2 w3", "negative": "w3 w2"}'),
        ("in.jsonl", '{"text": "w1"}\n{"text": "w1", "other": "w2 w3"}'),
        ("in.jsonl", '{"text": "w1"}\n' * 30 + '{"text": "w1", "text_pair": "w2"}'),
        ("in.jsonl", '{"query": "w1", "passages": ["w2", "w3"]}'),
        ("in.jsonl", '{"query": "w1", "doc": {"text": "w2"}}'),
        ("in.csv", "text,target\nw1,w1 w2 w3 w4 w5\n"),
        ("in.csv", "w1 w2.,w3 w4.\nw2 w1.,w3 w5.\n"),
        ("in.txt", "w1 w2.\tw3.\n"),
    ],
)
def test_what_may_be_half_of_a_pair_is_never_left_out(read, tokenizer, name, text):
    with pytest.raises(InputError, match="--columns"):
        list(read(name, text, *bert()))


@pytest.mark.parametrize(("name", "start"), [("in.txt", ""), ("in.csv", "id,text\n1,")])
def test_only_the_start_of_a_long_text_is_tokenised(read, tokenizer, monkeypatch, name, start):
    lengths, encode = [], text_reader._Tokenizer.encode

    def spy(self, texts, *more):
        lengths.extend(map(len, texts))
        return encode(self, texts, *more)

    monkeypatch.setattr(text_reader._Tokenizer, "encode", spy)
    limit = csv.field_size_limit()
    samples = read(name, start + "w1" + " " * 3000 + "w2 w3 " * 100_000, *bert(5))
    assert rows(samples, "input_ids") == [[START, W1, W2, W3, END]]
    assert max(lengths) < 10_000
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("word", "count", "length", "message"),
    [
        ("w1 ", 6_000_000, 5, "line 1 is over the limit of 16,000,000 characters"),
        ("w1 ", 400_000, "tokens", "over the limit of 1,000,000 characters"),
        ("w", 300_000, 5, "almost no tokens in its first 250,000 characters"),
    ],
)
def test_text_beyond_the_limits_is_refused(read, tokenizer, word, count, length, message):
    with pytest.raises(InputError, match=message):
        read("in.txt", word * count, *bert(length))


def test_a_quote_in_a_tsv_file_does_not_swallow_the_next_rows(read):
    text = 'text\tlabel\n" Half a quote\t1\nplain\t0\nand "more" here\t1\n'
    assert rows(read("in.tsv", text, STRINGS), "x") == [
        '" Half a quote',
        "plain",
        'and "more" here',
    ]


def test_an_unclosed_quote_is_named(read):
    with pytest.raises(InputError, match="line 3 has a quote"):
        read("in.csv", 'id,text\n1,one\n2,"two\n3,three\n', STRINGS)


def test_lines_are_tokenised_unpadded_and_cut_at_the_models_limit(read, tokenizer):
    samples = read("in.txt", "w1 w2\n\nw3\n" + "w1 " * 99, proto=encoders.encoder())
    assert [sample.label for sample in samples] == ["line 1", "line 3", "line 4"]
    assert rows(samples, "ids") == [
        [START, W1, W2, END],
        [START, W3, END],
        [START, *[W1] * 62, END],
    ]
    assert rows(samples, "attention_mask")[1] == [1, 1, 1]
    assert "cut at the model's limit of 64 tokens, which 1 exceeded" in samples.description


def test_a_fixed_length_is_padded_and_masked(read, tokenizer):
    samples = read("in.txt", "w1\n", *bert(5))
    assert rows(samples, "input_ids") == [[START, W1, END, PAD, PAD]]
    assert rows(samples, "attention_mask") == [[1, 1, 1, 0, 0]]


def test_pairs_of_texts_get_their_segments(read, tokenizer):
    samples = read("in.csv", "hypothesis,premise\nw3,w1 w2\n", *bert())
    assert rows(samples, "input_ids") == [[START, W1, W2, END, W3, END]]
    assert rows(samples, "token_type_ids") == [[0, 0, 0, 0, 1, 1]]


def test_a_tokenizer_elsewhere_is_given_by_file_or_folder(read, tokenizer, tmp_path):
    moved = tokenizer.rename(tmp_path / "tokenizer.json")
    with pytest.raises(InputError, match="Give one with --tokenizer"):
        read("in.txt", "w1", *bert())
    for path in (moved, tmp_path):
        assert rows(read("in.txt", "w1", *bert(), tokenizer=path), "input_ids")[0][1] == W1
    moved.write_text('{"w1": 0}')
    with pytest.raises(InputError, match=r"is not a tokenizer\.json"):
        read("in.txt", "w1", *bert(), tokenizer=moved)


def test_a_missing_library_names_its_extra(read, tmp_path, monkeypatch):
    save_tokenizer(tmp_path / "model")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r'pip install "ortkit\[data\]"'):
        read("in.txt", "w1", *bert())
