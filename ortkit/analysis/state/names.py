"""What the names of inputs and outputs say about state."""

import re

from ortkit.analysis.ports import mentions

_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_STEPS = "past|present|prev|previous|next|new|old|updated|initial|init|final"
_SIDES = "in|out|inputs?|outputs?|n"
_STATE = "states?|cached?|caches|hidden|cell|mems?|memory|buffers?|history|kv|pkv|[hc][nx]?"
_ATTENTION = "past|p?kv|keys?|values?|[kv]|att|attn|attention|mems?"
_ANNOTATIONS = "masks?|positions?|pos|lens?|lengths?"
_DATA = (
    f"^x$|^input$|ids?|tokens?|text|{_ANNOTATIONS}|audio|wave?|waveform|speech|pcm|signal"
    "|images?|img|pixels?|frames?|chunk|sample|feats?|features|embeds|obs|observation"
)
_ENDS_OF_A_SEQUENCE = {"h0": "h", "hn": "h", "hx": "h", "c0": "c", "cn": "c", "cx": "c"}


def stem(name: str) -> str:
    """A name less the words for its step: "past_key_values.0.key" and "present.0.key" share one."""
    if end := _ENDS_OF_A_SEQUENCE.get(name.lower().replace("_", "")):
        return end
    text = " ".join(_TOKEN.findall(name.removesuffix(":0"))).lower()
    text = re.sub(rf"\b(?:(?:past|present) key values?|{_STEPS}|{_SIDES})\b", "", text)
    return " ".join(text.split())


def mean_state(*names: str) -> bool:
    """Whether names of one stem are those of one tensor of state, after a step and before it."""
    return any(mentions(name, f"{_STEPS}|{_STATE}") for name in names)


def is_data(name: str) -> bool:
    """Whether an input is named as something that the caller feeds at each step."""
    is_numbered = re.fullmatch(r"\W*(x|input)\W*_?\d+", name) is not None
    return mentions(name, _DATA) and not (is_numbered or mentions(name, f"{_STEPS}|{_STATE}"))


def is_annotation(name: str) -> bool:
    """Whether an input is named as one that only describes another."""
    return mentions(name, _ANNOTATIONS)


def is_attention_cache(name: str) -> bool:
    return mentions(name, _ATTENTION)
