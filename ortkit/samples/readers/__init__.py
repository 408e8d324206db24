"""A reader for each form of --inputs, and the choice among them."""

import itertools
import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ortkit.samples.readers.arrays import read_array_sets, read_arrays
from ortkit.samples.readers.audio import SOUND_SUFFIXES, read_sounds
from ortkit.samples.readers.base import FORMS, Reading, SampleConsumer, in_order
from ortkit.samples.readers.delimited import is_table, read_delimited
from ortkit.samples.readers.images import IMAGE_SUFFIXES, read_images
from ortkit.samples.readers.records import read_json, read_json_lines, read_parquet
from ortkit.samples.readers.text import read_text
from ortkit.samples.readers.textfile import TextFile
from ortkit.samples.readers.workbooks import read_workbook

_TextReader = Callable[[TextFile, SampleConsumer], Reading]

_BINARY: dict[str, Callable[[Path, SampleConsumer], Reading]] = {
    **dict.fromkeys((".npz", ".npy", ".pb"), read_arrays),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
}
_TEXT: dict[str, _TextReader] = {
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    ".json": read_json,
}
_MEDIA = ((IMAGE_SUFFIXES, read_images), (SOUND_SUFFIXES, read_sounds))
_NOT_READ = (".xls", ".xlsb", ".ods", ".docx", ".pdf", ".arrow", ".pkl", ".pt", ".gz")
_JSON_START = re.compile(r'\{\s*("|$)|\[\s*([\[{"]|[-\d][^A-DF-Za-df-z]*$|$)')
_NUMBERS = re.compile(r"[-+\d.,;eE\s]+")
_LINES_LOOKED_AT, _CHARACTERS_LOOKED_AT = 20, 100_000


def choose_reader(path: Path, target: SampleConsumer) -> Reading:
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (*IMAGE_SUFFIXES, *SOUND_SUFFIXES):
        target.refuse_columns()
    if path.is_dir():
        return _read_folder(path, target)
    if path.exists() and not path.is_file():
        return read_arrays(path, target)  # a pipe can be read only once
    for suffixes, read in _MEDIA:
        if suffix in suffixes:
            return read([path], path.parent, target)
    if suffix in _NOT_READ:
        raise ValueError(f"{suffix} files are not read. {FORMS}")
    # By content, since --save-inputs writes an archive under any name that it is given.
    if suffix in _BINARY or zipfile.is_zipfile(path):
        return _BINARY.get(suffix, read_arrays)(path, target)
    file = TextFile(path)
    reading = (_TEXT.get(suffix) or _by_content(file, target))(file, target)
    return replace(reading, how=reading.how + file.remark)


def _by_content(file: TextFile, target: SampleConsumer) -> _TextReader:
    lines = itertools.islice(file.lines(), _LINES_LOOKED_AT)
    head = [line[:_CHARACTERS_LOOKED_AT] for _, line in lines]
    if head and _JSON_START.match(head[0]):
        return read_json
    has_words = not all(map(_NUMBERS.fullmatch, head))
    is_text = target.text_input or target.tokenizer or (target.ids_input and has_words)
    return read_text if is_text and not (target.flags.columns or is_table(head)) else read_delimited


def _read_folder(folder: Path, target: SampleConsumer) -> Reading:
    inside = in_order(folder.iterdir(), folder)
    archives = [path for path in inside if path.suffix.lower() == ".npz"]
    test_sets = [path for path in inside if path.is_dir() and any(path.glob("input_*.pb"))]
    if any(path.suffix.lower() == ".npy" or path.match("input_*.pb") for path in inside):
        return read_arrays(folder, target)
    if archives or test_sets:
        return read_array_sets(archives or test_sets, target)
    files = [path for path in in_order(folder.rglob("*"), folder) if path.is_file()]
    for suffixes, read in _MEDIA[:: 1 if target.image_input else -1]:
        if media := [path for path in files if path.suffix.lower() in suffixes]:
            return read(media, folder, target)
    if any(path.suffix.lower() == ".npy" for path in files):
        sets = [path for path in inside if path.match("test_data_set_*")]
        return read_array_sets(sets, target) if sets else read_arrays(folder, target)
    raise ValueError(f"the folder holds no inputs. {FORMS}")
