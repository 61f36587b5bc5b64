"""Real Llama checkpoints, small enough to make in a test, whose answers are known.

The one layer does nothing, so each token depends only on the one before it.
"""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|im_end|>"
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_SIZE = 320


def spell(text):
    """The text in the tokenizer's alphabet, which has one letter for each byte."""
    return _BYTES.pre_tokenize_str(text)[0][0]


def write_model(folder, *answers, shards=1, **settings):
    """Each answer is a list of distinct tokens; an earlier answer is a little more likely."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<|im_start|>", END, *letters, *(token for answer in answers for token in answer)]
    ids = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = _BYTES, decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    head = np.zeros((_SIZE, _SIZE))
    for rank, answer in enumerate(answers):
        for before, after in zip([spell("\n"), *answer], answer, strict=False):
            head[ids[after], ids[before]] = 2 - rank / 50
    config = {
        "model_type": "llama",
        "hidden_size": _SIZE,
        "intermediate_size": _SIZE,
        "vocab_size": _SIZE,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "max_position_embeddings": 1000,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_weights(folder, head, shards)
    return folder


def _write_weights(folder, head, shards):
    layer, nothing = "model.layers.0", np.zeros((_SIZE, _SIZE))
    norms = ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
    tensors = [
        ("model.embed_tokens", np.eye(_SIZE)),
        ("lm_head", head),
        *((name, np.ones(_SIZE)) for name in norms),
        *((f"{layer}.self_attn.{part}_proj", nothing) for part in "qkvo"),
        *((f"{layer}.mlp.{part}_proj", nothing) for part in ("gate", "up", "down")),
    ]
    files = {}
    for shard in range(shards):
        file = f"model-{shard}.safetensors" if shards > 1 else "model.safetensors"
        header, data = {}, b""
        for name, tensor in tensors[shard::shards]:
            start, data = len(data), data + tensor.astype("<f2").tobytes()
            entry = {"dtype": "F16", "shape": tensor.shape, "data_offsets": [start, len(data)]}
            header[f"{name}.weight"], files[f"{name}.weight"] = entry, file
        encoded = json.dumps(header).encode()
        (folder / file).write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
