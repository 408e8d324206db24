"""Text, as strings and through tokenizers. .ci/versions runs this with 0.22 too."""

import sys

import numpy as np
import pytest

import encoders
from graphs import tensor
from ortkit.errors import InputError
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
        ("in.csv", 'id,text\n1,"Well, déjà vu."\n2,\n3,No; 2 more\n'),
        ("in.tsv", "sentence\tlabel\nWell, déjà vu.\t1\nNo; 2 more\t0\n"),
        ("in.tsv", "Well, déjà vu.\t1\nNo; 2 more\t0\n"),
        ("in.jsonl", '{"text": "Well, déjà vu.", "label": 1}\n{"text": "No; 2 more"}'),
        ("in.json", '["Well, d\\u00e9jà vu.", "No; 2 more"]'),
    ],
)
def test_strings_as_people_save_them(read, name, text):
    assert rows(read(name, text, STRINGS), "x") == ["Well, déjà vu.", "No; 2 more"]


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
