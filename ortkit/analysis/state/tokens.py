"""A decoder's inputs that hold its new tokens, and those that only say where the tokens stand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from onnx import TensorProto

from ortkit import ops
from ortkit.analysis import tracing
from ortkit.analysis.ports import mentions
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph, attribute, operand
from ortkit.ops import Trait

_Specs: TypeAlias = Mapping[str, TensorSpec]
_ENCODER = "encoder|enc|cross|source|src|memory"
_ROW_LENGTHS, _TOTAL_LENGTH = 5, 6  # operands of GroupQueryAttention
_WRITE_INDEX = 2  # of TensorScatter
_PASSING_ON = ops.names(Trait.CONVERTS) | ops.names(Trait.MOVES) | {"Expand"}


class TokenInputs(NamedTuple):
    """Each input is None if the model has no such input."""

    new: tuple[str, int] | None = None
    """An input and its axis, whose size is the number of tokens in a step."""
    mask: str | None = None
    """[batch, tokens so far], with 0 for padding."""
    positions: str | None = None
    """[batch, new tokens]: how many real tokens come before each."""
    places: str | None = None
    """[new tokens]: each one's index in the cache."""
    write_index: str | None = None
    """[batch]: the index in the cache of the first new token."""
    last_index: str | None = None
    """[batch]: the index in the cache of each row's last real token."""
    total: str | None = None
    """One number: how many tokens there are so far."""
    packs: bool = False
    """Whether attention only counts a row's tokens, and takes them from the front of its cache."""
    counts_padding: bool = False
    """Whether the graph makes positions from the length of the cache, padding included."""
    recalls_padding: bool = False
    """Whether there is a recurrent state beside the cache that the mask does not reach."""


def find_token_inputs(
    graph: Graph | None,
    fed: _Specs,
    links: Mapping[str, str],
    new: tuple[str, int] | None,
    has_encoder: bool,
) -> TokenInputs:
    """`new` is given if the shapes show it. Otherwise it is looked for by name."""
    ids = [n for n in _named(fed, "ids|tokens?", 2) if not mentions(n, f"positions?|{_ENCODER}")]
    new = new or ((ids[0], 1) if ids else None)
    if new is None:
        return TokenInputs()
    found = _of_operators(graph, fed, links) if graph else TokenInputs()
    masks = [n for n in fed if mentions(n, "masks?") and not _is_encoders(n, fed, new[0])]
    masks = [name for name in masks if mentions(name, "decoder")] or masks
    # Beside an encoder, a lone mask with no telling name may be over the encoder's tokens.
    is_clear = not has_encoder or sum(mentions(name, "masks?") for name in fed) > 1
    usable = [
        name
        for name in _named(fed, "masks?", 2, kinds="iubf")
        if fed[name].dtype.kind != "f" or (graph is not None and _is_ones_and_zeros(graph, name))
        if name in masks and not mentions(name, "pad|padding")  # such a mask may be inverted
        if is_clear or mentions(f"{name} {(fed[name].shape or ())[1]}", "decoder|past|total")
    ]
    mask = found.mask or (usable[0] if len(usable) == 1 else None)
    has_cache = found.packs or any(_is_cache(graph, *pair) for pair in links.items())
    if not has_cache:
        return TokenInputs(new)
    # Under a mask that the state cannot read, only the caller knows the positions.
    positions = [] if masks and not mask else _named(fed, "positions?|pos", 2)
    places = [name for name in _named(fed, "cache positions?", 1) if name != found.write_index]
    found = found._replace(
        new=new,
        mask=mask,
        positions=positions[0] if len(positions) == 1 else None,
        places=places[0] if places else None,
    )
    if graph and mask and not (found.packs or positions):
        return found._replace(counts_padding=_makes_positions(graph, [mask, *links.values()]))
    return found


def _named(fed: _Specs, pattern: str, rank: int, kinds: str = "iu") -> list[str]:
    return [
        name
        for name, spec in fed.items()
        if spec.kind == "tensor" and not spec.optional and spec.dtype.kind in kinds
        if len(spec.shape or ()) == rank and mentions(name, pattern)
    ]


def _is_ones_and_zeros(graph: Graph, mask: str) -> bool:
    """Whether a mask of floats is read as 1 for a token. Others are added to the scores."""
    for node, slot in graph.readers(mask):
        if node.op_type == "Sub" and graph.integers(node.input[1 - slot]) == (1,):
            return True
        if node.op_type == "Cast" and attribute(node, "to") == TensorProto.BOOL:
            return True
        if not slot and node.op_type in _PASSING_ON and _is_ones_and_zeros(graph, node.output[0]):
            return True
    return False


def _is_encoders(mask: str, fed: _Specs, tokens: str) -> bool:
    """Whether a mask is named for an encoder, or is as long as an encoder's output."""
    length = (fed[mask].shape or (None,))[-1]
    if mentions(f"{mask} {length}", _ENCODER):
        return True
    is_own = not isinstance(length, str) or length in (fed[tokens].shape or ())
    encoded = (spec for name, spec in fed.items() if mentions(name, _ENCODER))
    return not is_own and any(length in (spec.shape or ()) for spec in encoded)


def _is_cache(graph: Graph | None, output: str, name: str) -> bool:
    return (
        mentions(name, "past|p?kv|keys?|values?")
        or (graph is not None and tracing.is_attended(graph, name))
        or (graph is not None and graph.producer(output, "TensorScatter") is not None)
    )


def _of_operators(graph: Graph, fed: _Specs, links: Mapping[str, str]) -> TokenInputs:
    """The inputs that GroupQueryAttention and TensorScatter show the meaning of."""

    def fed_as(value: str) -> str | None:
        sources = [each.value for each in tracing.origins(graph, value)]
        return sources[0] if len(sources) == 1 and sources[0] in fed else None

    for origin in (each for output in links for each in tracing.origins(graph, output)):
        if origin.node and origin.operator == "TensorScatter":
            return TokenInputs(write_index=fed_as(operand(origin.node, _WRITE_INDEX)))
        if origin.node and origin.operator == tracing.GROUP_QUERY_ATTENTION:
            lengths, total = (operand(origin.node, n) for n in (_ROW_LENGTHS, _TOTAL_LENGTH))
            last_index = fed_as(lengths)
            sources = tracing.upstream(graph, lengths) or tracing.upstream(
                graph, total, by_shape=True
            )
            masks = [n for n in sources & fed.keys() if len(fed[n].shape or ()) == 2]
            masks = [n for n in masks if n != last_index and not mentions(n, "ids|positions?")]
            mask = masks[0] if len(masks) == 1 else None
            return TokenInputs(mask=mask, last_index=last_index, total=fed_as(total), packs=True)
    return TokenInputs()


def _makes_positions(graph: Graph, inputs: list[str]) -> bool:
    """Whether these inputs' lengths choose rows of a table of weights, or become angles."""
    readers = (node for name in inputs for node, _ in graph.readers(name))
    lengths = [node.output[0] for node in readers if node.op_type == "Shape"]
    for value in graph.downstream(lengths):
        for node, slot in graph.readers(value):
            is_lookup = slot > 0 and node.op_type in ("Gather", "Slice")
            is_table = is_lookup and len(graph.constant_shape(node.input[0]) or ()) == 2
            is_position = is_table or node.op_type in ("Sin", "Cos")
            if is_position and not tracing.is_made_from(graph, value, inputs[0]):
                return True
    return False
