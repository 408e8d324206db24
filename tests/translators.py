"""A tiny encoder and decoder, in the files that optimum exports, and a loader for them."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from decoders import weights
from graphs import tensor
from tokenizer import save_tokenizer

WIDTH, WORDS, START, END = 64, 50, 2, 3
ENCODER, MERGED = "encoder_model", "decoder_model_merged"
FIRST, LATER = "decoder_model", "decoder_with_past_model"
_HEADER = '<ir_version: 9, opset_import: ["" : 17]>'
_OWN, _CROSS = "past_key_values.0.decoder.key", "past_key_values.0.encoder.key"


def _model(text, names=(), seed=0):
    proto = parser.parse_model(_HEADER + text)
    square = dict.fromkeys(("mix", "own", "cross"), (WIDTH, WIDTH))
    found = weights(seed, words=(WORDS, WIDTH), head=(WIDTH, WORDS), **square)
    found |= {name: found[name] / 3 for name in square}
    found |= {"one": np.int64([1]), "unit": np.int64(1), "nought": np.int64(0)}
    found |= {"lowest": np.float32(-1e30)}
    graph, names = proto.graph, dict(names)
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in found.items() if n in used)
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for listed in (each for node in graph.node for each in (node.input, node.output)):
        listed[:] = [names.get(name, name) for name in listed]
    return proto


def encoder():
    return _model(f"""g (int64[batch, source] input_ids, int64[batch, source] attention_mask)
        => (float[batch, source, {WIDTH}] last_hidden_state) {{
        word = Gather(words, input_ids)  mixed = MatMul(word, mix)  last_hidden_state = Tanh(mixed)
    }}""")


def decoder(has_past=False, gives_cache=True, seed=0):
    def cache(name, length):
        return f", float[batch, {length}, {WIDTH}] {name}"

    inputs = cache("encoder_hidden_states", "source")
    outputs = (cache("keys", "total") + cache("heard", "source") * (not has_past)) * gives_cache
    caches = "keys = MatMul(word, own)  heard = MatMul(encoder_hidden_states, cross)"
    names = {"keys": "present.0.decoder.key", "heard": "present.0.encoder.key"}
    if has_past:
        inputs = cache("before", "past") + cache("heard", "source")
        caches = "key = MatMul(word, own)  keys = Concat<axis=1>(before, key)"
        names |= {"before": _OWN, "heard": _CROSS}
    text = f"""g (int64[batch, source] encoder_attention_mask, int64[batch, new] input_ids{inputs})
        => (float[batch, new, {WORDS}] logits{outputs}) {{
        word = Gather(words, input_ids)  {caches}
        lengths = Shape<start=1, end=2>(keys)  end = Squeeze(lengths)
        counts = Shape<start=1, end=2>(word)  count = Squeeze(counts)  start = Sub(end, count)
        places = Range(start, end, unit)  column = Unsqueeze(places, one)
        all = Range(nought, end, unit)  causal = GreaterOrEqual(column, all)
        turned = Transpose<perm=[0, 2, 1]>(keys)  scores = MatMul(word, turned)
        allowed = Where(causal, scores, lowest)  shares = Softmax(allowed)
        said = MatMul(shares, keys)  hidden = Add(word, said)
        flags = Cast<to=9>(encoder_attention_mask)  real = Unsqueeze(flags, one)
        source = Transpose<perm=[0, 2, 1]>(heard)  matches = MatMul(hidden, source)
        unpadded = Where(real, matches, lowest)  focus = Softmax(unpadded)
        read = MatMul(focus, heard)  both = Add(hidden, read)  logits = MatMul(both, head)
    }}"""
    return _model(text, names, seed)


def merged():
    first, later = decoder().graph, decoder(has_past=True).graph
    empty = numpy_helper.from_array(np.zeros((0, 1, WIDTH), "f"))
    later.node.append(helper.make_node("Constant", [], [first.output[-1].name], value=empty))
    names = [each.name for each in first.output]
    branches = {
        name: helper.make_graph(graph.node, name, [], [tensor(each, None) for each in names])
        for name, graph in (("else_branch", first), ("then_branch", later))
    }
    choice = helper.make_node("If", ["use_cache_branch"], names, **branches)
    inputs = [*first.input, *later.input[2:], tensor("use_cache_branch", [1], bool)]
    graph = helper.make_graph([choice], "merged", inputs, first.output, first.initializer)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def save(folder, stems, subfolder="", **saving):
    """The export, with its tokenizer and settings."""
    has_cache = {MERGED, LATER} & set(stems)
    models = {ENCODER: encoder(), MERGED: merged(), LATER: decoder(has_past=True)}
    models[FIRST] = decoder(gives_cache=bool(has_cache))
    save_tokenizer(folder)
    (folder / subfolder).mkdir(exist_ok=True)
    for stem in stems:
        path = folder / subfolder / f"{stem}.onnx"
        onnx.save(models[stem], path, location=f"{stem}.onnx_data", **saving)
    config = {"model_type": "tiny", "max_position_embeddings": 7, "eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": START}))
    return folder


def scores(run, stems, ids, tokens):
    """Those of each step, as a loader gets them from the files `stems`. `run` takes a stem."""
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    known = {"encoder_attention_mask": feeds["attention_mask"]}
    known["encoder_hidden_states"] = run(ENCODER, feeds)["last_hidden_state"]
    known |= dict.fromkeys((_OWN, _CROSS), np.zeros((1, 0, WIDTH), "f"))
    if stems == [FIRST]:
        return run(FIRST, known | {"input_ids": np.int64([tokens])})["logits"][0]
    rows = []
    for step, token in enumerate(tokens):
        known |= {"input_ids": np.int64([[token]]), "use_cache_branch": np.array([step > 0])}
        outputs = run(stems[-1 if step else 0], known)
        rows.append(outputs.pop("logits")[0, -1])
        known |= {n.replace("present", "past_key_values"): v for n, v in outputs.items() if v.size}
    return np.array(rows)
