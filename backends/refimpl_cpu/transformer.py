"""BERT, DistilBERT, RoBERTa, MPNet and DINOv2 on integer layers, straight from a model's files.

A batch is its sequences' tokens, one after another, with no padding. `layers.py` says why no
sequence changes another's result. Neither torch nor transformers is imported: that takes seconds.
"""

import importlib
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from safetensors import safe_open

from refimpl.dispatch import Array
from refimpl.embedding import images, texts
from refimpl.embedding.models import PROBES, Files, Model, Unsupported, fingerprint
from refimpl_common.threads import Threads
from refimpl_cpu.backend import BACKEND
from refimpl_cpu.compiler import INSTRUCTIONS
from refimpl_cpu.layers import Linear, attention, gelu, layer_norm

_BATCH_TOKENS = 192  # which keeps a layer's integer input in the second cache
_TOKENIZED_AT_ONCE = 128
_INT8_ERROR = 0.02
"""The most squared error that int8 may give on the probes, as a share of their variance."""

# A block's query, key and value, the attention's output and norm, and the rest's two and norm.
_QKV = ("query", "key", "value")
_DENSE = ("intermediate.dense", "output.dense", "output.LayerNorm")
_BERT = (*(f"attention.self.{part}" for part in _QKV), "attention.output.dense")
_BERT += ("attention.output.LayerNorm", *_DENSE)
_MPNET = (*(f"attention.attn.{part}" for part in "qkvo"), "attention.LayerNorm", *_DENSE)
_DINO = (*(f"attention.attention.{part}" for part in _QKV), "attention.output.dense")
_DINO += ("norm1", "mlp.fc1", "mlp.fc2", "norm2")
_DISTIL = (*(f"attention.{part}_lin" for part in ("q", "k", "v", "out")), "sa_layer_norm")
_DISTIL += ("ffn.lin1", "ffn.lin2", "output_layer_norm")
_BLOCKS = {"mpnet": _MPNET, "dinov2": _DINO, "distilbert": _DISTIL}
_BLOCKS |= dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT)
# DistilBERT's names for BERT's settings, and older names of weights.
_SETTINGS = {"dim": "hidden_size", "n_heads": "num_attention_heads", "activation": "hidden_act"}
_SETTINGS |= {"n_layers": "num_hidden_layers"}
_PARTS = {"gamma": "weight", "beta": "bias", "transformer": "encoder"}

_POOLING = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_EXTRAS = ("default_prompt_name", "truncate_dim")
_PLAIN = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


def load(files: Files, precision: str | None) -> Model:
    if not BACKEND.has_cpu_kernels():
        raise Unsupported("the integer code needs numba")
    weights = _Weights(files)
    model: _Transformer = (_Images if files.are_for_images() else _Texts)(files, weights)
    model.round_weights(weights, precision or "int16")
    model.sha256 = fingerprint(weights.used.items(), weights.config, *model.settings)
    # Only with VNNI is int8 faster. Outliers among the activations may leave it too few steps.
    if precision is None and "VNNI" in INSTRUCTIONS:
        probes, int16 = model.probes(), model.blocks
        fine = model.vectors(probes)
        model.round_weights(weights, "int8")
        if not np.mean((model.vectors(probes) - fine) ** 2) <= _INT8_ERROR * fine.var(0).mean():
            model.precision, model.blocks = "int16", int16
    return model


class _Weights:
    def __init__(self, files: Files) -> None:
        self.config = config = files.json("config.json")
        if config.get("model_type") == "distilbert":
            config |= {_SETTINGS[key]: config[key] for key in _SETTINGS.keys() & config.keys()}
        if (
            config.get("model_type") not in _BLOCKS
            or config.get("hidden_act") != "gelu"
            or config.get("position_embedding_type", "absolute") != "absolute"
            or any(map(config.get, ("is_decoder", "auto_map", "quantization_config")))
            or files.are_for_images() != (config["model_type"] == "dinov2")
            or not (path := files.path("model.safetensors"))
        ):
            raise Unsupported("this kind of network, or of file, has no integer code")
        self._file = safe_open(path, "numpy")
        prefix, names = config["model_type"].removeprefix("xlm-") + ".", self._file.keys()
        self._names = {
            ".".join(_PARTS.get(part, part) for part in name.removeprefix(prefix).split(".")): name
            for name in names
        }
        if any(self._file.get_slice(name).get_dtype() == "BF16" for name in names):
            importlib.import_module("ml_dtypes")  # which gives NumPy that type, in half a second
        self.used: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise Unsupported(f"it has no {name}, which the integer code needs")
        if name not in self.used:
            self.used[name] = np.asarray(self._file.get_tensor(self._names[name]), np.float32)
        return self.used[name]

    def pair(self, name: str) -> tuple[Array, Array]:
        return self[f"{name}.weight"], self[f"{name}.bias"]


class _Block:
    def __init__(self, weights: _Weights, prefix: str, precision: str) -> None:
        config = weights.config
        names = _BLOCKS[config["model_type"]]
        *qkv, mix, first, up, down, second = (weights.pair(prefix + name) for name in names)
        self._norms_first, self._epsilon = names is _DINO, config.get("layer_norm_eps", 1e-12)
        if names is _DINO:
            a, b = (weights[f"{prefix}layer_scale{n}.lambda1"] for n in (1, 2))
            mix, down = (mix[0] * a[:, None], mix[1] * a), (down[0] * b[:, None], down[1] * b)
        joined = tuple(np.concatenate(parts) for parts in zip(*qkv, strict=True))
        self._layers = [Linear(w, bias, precision) for w, bias in (joined, mix, up, down)]
        self._norms = np.array([first, second])

    def __call__(self, x: Array, starts: Array, by_distance: Array) -> Array:
        qkv, mix, up, down = self._layers

        def feed_forward(x: Array) -> Array:
            gelu(hidden := up(x))
            return down(hidden)

        parts = (lambda x: mix(attention(qkv(x), starts, by_distance))), feed_forward
        for part, norm in zip(parts, self._norms, strict=True):
            if self._norms_first:
                x = x + part(layer_norm(x, norm, self._epsilon))
            else:
                x = layer_norm(x + part(x), norm, self._epsilon)
        return x


class _Transformer(Model):
    settings: list[Any]
    """What decides a vector, beside the weights."""

    def __init__(self, weights: _Weights, norm: str) -> None:
        config = weights.config
        self.width, heads = config["hidden_size"], config["num_attention_heads"]
        if heads < 1 or self.width % heads:
            raise ValueError("its heads do not divide its width")
        self._norm = np.array(weights.pair(norm)), config.get("layer_norm_eps", 1e-12)
        self._by_distance = np.zeros((heads, 0), np.float32)

    def round_weights(self, weights: _Weights, precision: str) -> None:
        numbers = range(weights.config["num_hidden_layers"])
        self.blocks = [_Block(weights, f"encoder.layer.{n}.", precision) for n in numbers]
        self.precision = precision

    def embed(self, pieces: list[Any]) -> Iterator[tuple[list[int], Array]]:
        batches: list[list[int]] = []
        room = 0
        for place, piece in enumerate(pieces):
            if room <= 0:
                batches.append([])
                room = _BATCH_TOKENS
            batches[-1].append(place)
            room -= piece.size
        with closing(Threads()) as threads:
            work = (([pieces[place] for place in batch],) for batch in batches)
            yield from zip(batches, threads.map(self.vectors, work), strict=True)

    def vectors(self, pieces: list[Any]) -> Array:
        raise NotImplementedError

    def probes(self) -> list[Any]:
        raise NotImplementedError

    def _states(self, x: Array, sizes: list[int]) -> list[Array]:
        """Each sequence's tokens after the last block."""
        starts = np.cumsum([0, *sizes], dtype=np.int64)
        for block in self.blocks:
            x = block(x, starts, self._by_distance)
        return np.split(x, starts[1:-1])


class _Texts(_Transformer):
    """As sentence-transformers runs a transformer, its pooling, and perhaps a normalisation."""

    def __init__(self, files: Files, weights: _Weights) -> None:
        super().__init__(weights, "embeddings.LayerNorm")
        self._takes_first, self._normalises, longest = _modules(files)
        self._tokenizer, usual = _tokenizer(files)
        config, kind = weights.config, weights.config["model_type"]
        self._words = weights["embeddings.word_embeddings.weight"]
        first = config.get("pad_token_id", 1) + 1 if "roberta" in kind else 2 * (kind == "mpnet")
        self._positions = weights["embeddings.position_embeddings.weight"][first:]
        if kind == "mpnet":
            table = weights["encoder.relative_attention_bias.weight"]
            buckets = [_bucket(d) for d in range(-len(self._positions), len(self._positions))]
            self._by_distance = np.ascontiguousarray(
                table[buckets].reshape(len(buckets), len(self._by_distance)).T
            )
        elif kind != "distilbert":
            types = weights["embeddings.token_type_embeddings.weight"]
            self._positions = self._positions + types[0]
        self.window = int(min(len(self._positions), longest or usual))
        reading = self._tokenizer.get_vocab(), [list(map(int, ids)) for ids in self.tokens(PROBES)]
        self.settings = [self._takes_first, self._normalises, self.window, *reading]

    def tokens(self, texts: list[str]) -> list[Sequence[int]]:
        chunks = (
            texts[i : i + _TOKENIZED_AT_ONCE] for i in range(0, len(texts), _TOKENIZED_AT_ONCE)
        )
        encode = self._tokenizer.encode_batch_fast
        return [array("i", encoding.ids) for chunk in chunks for encoding in encode(chunk)]

    def probes(self) -> list[texts.Window]:
        return [parts[0] for parts in texts.windows(PROBES, self)]

    def vectors(self, pieces: list[texts.Window]) -> Array:
        x = np.concatenate([self._words[p.tokens] + self._positions[: p.size] for p in pieces])
        states = self._states(layer_norm(x, *self._norm), [piece.size for piece in pieces])
        rows = [own[0] if self._takes_first else own.mean(axis=0) for own in states]
        return np.array([_unit(row) for row in rows] if self._normalises else rows)


class _Images(_Transformer):
    """DINOv2's class token, with unit norm."""

    def __init__(self, files: Files, weights: _Weights) -> None:
        super().__init__(weights, "layernorm")
        self.preparation = self._preparation = files.preparation()
        self.settings = [self.preparation]
        kernel, bias = weights.pair("embeddings.patch_embeddings.projection")
        self._patch = kernel.shape[-1]
        if kernel.shape != (self.width, 3, self._patch, self._patch):
            raise Unsupported("its patches are not square and in colour")
        self._projection = Linear(kernel.reshape(self.width, -1), bias, "int16")
        positions = weights["embeddings.position_embeddings"][0]
        self._first = weights["embeddings.cls_token"][0] + positions[:1]
        self._positions = {
            side: _resized(positions[1:], side // self._patch) for side in self.preparation.sides
        }

    def probes(self) -> list[images.Picture]:
        return images.probes(self._preparation.sides[0], self._preparation)

    def vectors(self, pieces: list[images.Picture]) -> Array:
        sequences = []
        for piece in pieces:
            n, patch = piece.size // self._patch, self._patch
            grid = piece.pixels()[:, : n * patch, : n * patch].reshape(3, n, patch, n, patch)
            patches = np.ascontiguousarray(grid.transpose(1, 3, 0, 2, 4).reshape(n * n, -1))
            x = self._projection(patches) + self._positions[piece.size]
            sequences.append(np.concatenate([self._first, x]))
        states = self._states(np.concatenate(sequences), [len(x) for x in sequences])
        return np.array([_unit(layer_norm(own[:1], *self._norm)[0]) for own in states])


def _modules(files: Files) -> tuple[bool, bool, int | None]:
    """Whether a vector is the first token's, whether it is normalised, and the longest text."""
    if not (modules := files.json("modules.json")):
        return False, False, None
    kinds = [re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
        raise Unsupported("one of its modules has no integer code")
    given = files.json(f"{modules[1]['path']}/config.json")
    old = [_POOLING.get(key) for key in given if "pooling_mode_" in key and given[key]]
    pooling = np.ravel(given.get("pooling_mode", old)).tolist()
    own = files.json("sentence_bert_config.json")
    unusual = {key for key, value in own.items() if value and value != _PLAIN.get(key)}
    if (
        pooling not in (["mean"], ["cls"])
        or modules[0]["path"]
        or not own  # it may then have an older name
        or unusual - {"max_seq_length"}
        or any(map(files.json("config_sentence_transformers.json").get, _EXTRAS))
    ):
        raise Unsupported("its pooling, its prompt or another setting has no integer code")
    return pooling == ["cls"], len(kinds) == 3, own.get("max_seq_length")


def _tokenizer(files: Files) -> tuple[Any, float]:
    """It, and the longest text that it is meant for."""
    from tokenizers import Tokenizer

    if not (path := files.path("tokenizer.json")):
        raise Unsupported("it has no tokenizer.json, which the integer code needs")
    tokenizer, given = Tokenizer.from_file(str(path)), files.json("tokenizer_config.json")
    for key, part, name in (
        ("do_lower_case", tokenizer.normalizer, "lowercase"),
        ("strip_accents", tokenizer.normalizer, "strip_accents"),
        ("tokenize_chinese_chars", tokenizer.normalizer, "handle_chinese_chars"),
        ("add_prefix_space", tokenizer.pre_tokenizer, "add_prefix_space"),
    ):
        if key in given and getattr(part, name, given[key]) != given[key]:
            raise Unsupported(f"its tokenizer's two files disagree on {key}")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, given.get("model_max_length", math.inf)


def _unit(row: Array) -> Array:
    return row / max(np.sqrt(np.sum(row * row)), 1e-12)


def _bucket(distance: int) -> int:
    """MPNet's: one for each distance below 8, and then two for each doubling."""
    n = abs(distance)
    return 16 * (distance > 0) + (n if n < 8 else min((n * n).bit_length() + 1, 15))


def _resized(positions: Array, side: int) -> Array:
    """A square grid of vectors, resized as by torch's bicubic `interpolate`."""
    old = math.isqrt(len(positions))
    centres = (np.arange(side) + 0.5) * old / side - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    cubic = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    grid = positions.reshape(old, old, -1)
    for _ in range(2):
        grid = (grid[taps.clip(0, old - 1)] * cubic[..., None, None]).sum(axis=1).swapaxes(0, 1)
    return grid.reshape(side * side, -1).astype(np.float32)
