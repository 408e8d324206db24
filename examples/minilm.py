"""What the MiniLM examples share: from text to feeds, and from outputs to sentence vectors."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = f"hf://{REPOSITORY}/onnx/model.onnx"


def sentences():
    return Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()


def load_tokenizer(*, truncate=True):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = None  # the file asks for 128 tokens in every row
    if not truncate:
        tokenizer.truncation = None
    return tokenizer.compile()


def tokenize(tokenizer, texts):
    """Feeds with a row for each text, padded to the longest."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch(list(texts))]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def vectors(feeds, outputs):
    """A unit vector for each row: the mean of its tokens, without the padding."""
    mask = feeds["attention_mask"][..., None].astype(np.float32)
    sums = (outputs["last_hidden_state"] * mask).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
