"""A reader for each form of --inputs, and the choice among them."""

import itertools
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from ortkit.samples.files import FORMS
from ortkit.samples.readers.arrays import read_array_sets, read_arrays
from ortkit.samples.readers.audio import SOUND_SUFFIXES, read_sounds
from ortkit.samples.readers.base import Reading, SampleConsumer, in_order, lines
from ortkit.samples.readers.images import IMAGE_SUFFIXES, read_images
from ortkit.samples.readers.records import read_json, read_json_lines
from ortkit.samples.readers.table import read_table
from ortkit.samples.readers.text import read_text

_BY_SUFFIX: dict[str, Callable[[Path, SampleConsumer], Reading]] = {
    **dict.fromkeys((".npz", ".npy", ".pb"), read_arrays),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    **dict.fromkeys((".csv", ".tsv"), read_table),
    ".json": read_json,
}
_MEDIA = ((IMAGE_SUFFIXES, read_images), (SOUND_SUFFIXES, read_sounds))
_NOT_READ = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".parquet", ".arrow", ".pkl", ".pt", ".gz")
_JSON_START = re.compile(r'\{\s*("|$)|\[\s*([\[{"]|[-\d][^A-DF-Za-df-z]*$|$)')
_NUMBERS = re.compile(r"[-+\d.,;eE\s]+")
_LINES_LOOKED_AT = 20


def choose_reader(path: Path, target: SampleConsumer) -> Reading:
    if path.is_dir():
        return _read_folder(path, target)
    suffix = path.suffix.lower()
    if path.exists() and not path.is_file():
        return read_arrays(path, target)  # a pipe can be read only once
    for suffixes, read in _MEDIA:
        if suffix in suffixes:
            return read([path], path.parent, target)
    if suffix in _NOT_READ:
        raise ValueError(f"{suffix} files are not read. {FORMS}")
    # By content, since --save-inputs writes an archive under any name that it is given.
    if zipfile.is_zipfile(path):
        return read_arrays(path, target)
    return (_BY_SUFFIX.get(suffix) or _by_content(path, target))(path, target)


def _by_content(path: Path, target: SampleConsumer) -> Callable[[Path, SampleConsumer], Reading]:
    head = [line for _, line in itertools.islice(lines(path), _LINES_LOOKED_AT)]
    if head and _JSON_START.match(head[0]):
        return read_json
    has_words = not all(map(_NUMBERS.fullmatch, head))
    is_text = target.text_input or target.tokenizer or (target.ids_input and has_words)
    return read_text if is_text else read_table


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
