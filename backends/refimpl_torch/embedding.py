"""Any model of sentence-transformers, or of transformers for images, in float32.

A float product's last bits depend on its shape. So a CPU takes one piece at a time. A GPU takes a
fixed number of pieces of one size, so that nothing is padded, and a piece's own size sets every
shape. It takes one at a time too, at any size where public probes show that company matters.

Probes are not enough for a CPU. Its loops round their last few entries in another way, which shows
in some texts only: a model can pass its probes, and yet other texts depend on their place.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from refimpl.dispatch import Array
from refimpl.embedding import images
from refimpl.embedding.models import PROBES, Files, Model, fingerprint
from refimpl.embedding.texts import Window

_GPUS = ("cuda", "mps", "xpu")
_GPU_BATCH = 32


def load(files: Files, device: str | None, cuts: bool) -> Model:
    from transformers.utils import logging

    logging.disable_progress_bar()
    is_for_images = not cuts and files.are_for_images()
    return _Images(files, device) if is_for_images else _Texts(files, device, cuts)


def _pretrained(make: Callable[..., Any], files: Files, needed: list[str], **options: Any) -> Any:
    """From the cache, if it knows the `needed` files. A missing one would be made up in silence."""
    options |= {"revision": files.revision, "trust_remote_code": False}
    if not files.is_local and all(map(files.cached, needed)):
        with suppress(OSError, ValueError, TypeError):
            return make(files.name, local_files_only=True, **options).float()
    return make(files.name, **options).float()


def _weights(network: Any) -> Iterator[tuple[str, Array]]:
    """With a batch norm's statistics. Of a name, only the layers' numbers outlast a new version.

    A pooler is not run, and is made up at random where a file has none.
    """
    for name, w in network.state_dict().items():
        if w.is_floating_point() and "pooler." not in name:
            yield ".".join(filter(str.isdigit, name.split("."))), w.numpy(force=True)


class _Batched(Model):
    precision = "float32"

    def __init__(self, network: Any) -> None:
        self._network, self._batch = network, dict[int, int]()
        self._device = next(network.parameters()).device

    def embed(self, pieces: list[Any]) -> Iterator[tuple[list[int], Array]]:
        alike = defaultdict(list)
        for place, piece in enumerate(pieces):
            alike[piece.size].append(place)
        for size, places in alike.items():
            if size not in self._batch:
                is_batched = self._device.type in _GPUS and self._ignores_company(size)
                self._batch[size] = _GPU_BATCH if is_batched else 1
            count = self._batch[size]
            for batch in (places[i : i + count] for i in range(0, len(places), count)):
                filled = [pieces[place] for place in (batch * count)[:count]]
                yield batch, self._vectors(filled)[: len(batch)]

    def _ignores_company(self, size: int) -> bool:
        probes = (self._probes(size) * _GPU_BATCH)[:_GPU_BATCH]
        # A mixture of experts routes tokens, so the other texts decide the shapes of its products.
        has_experts = any("experts" in name for name, _ in self._network.named_modules())
        if has_experts or any(probe.size != size for probe in probes):
            return False
        order = [(2 * place + 2) % _GPU_BATCH for place in range(_GPU_BATCH)]
        moved = self._vectors([probes[place] for place in order])
        return bool((moved == self._vectors(probes)[order]).all())

    def _probes(self, size: int) -> list[Any]:
        raise NotImplementedError

    def _vectors(self, pieces: list[Any]) -> Array:
        raise NotImplementedError


class _Texts(_Batched):
    def __init__(self, files: Files, device: str | None, cuts: bool) -> None:
        from sentence_transformers import SentenceTransformer

        # Before version 6, it would import any class that a folder names.
        for module in files.json("modules.json") if files.is_local else ():
            if not module["type"].startswith("sentence_transformers."):
                raise ValueError(f"it needs code of its own, {module['type']}, which is never run")
        needed = ["modules.json", "tokenizer_config.json"]
        super().__init__(network := _pretrained(SentenceTransformer, files, needed, device=device))
        self.window = math.inf if cuts else network.max_seq_length or math.inf
        self.width = len(network.encode("a", show_progress_bar=False))
        if not cuts:
            config = getattr(getattr(network[0], "auto_model", None), "config", None)
            modules = [*map(_settings, network), self.width]
            reading = network.tokenizer.get_vocab(), self.tokens(PROBES), str(self.window)
            self.sha256 = fingerprint(
                _weights(network), vars(config) if config else {}, modules, *reading
            )

    def tokens(self, texts: list[str]) -> list[Sequence[int]]:
        network = self._network
        prepare = getattr(network, "preprocess", None) or network.tokenize  # renamed in version 6
        prompt = network.prompts.get(network.default_prompt_name) or ""
        return [prepare([prompt + text])["input_ids"].flatten().tolist() for text in texts]

    def _probes(self, size: int) -> list[Window]:
        shape = _GPU_BATCH, max(size - len(self.tokens([""])[0]), 0)
        texts = list(map(" ".join, np.random.RandomState(0).choice(list("abcdefgh"), shape)))
        return list(map(Window, texts, self.tokens(texts)))

    def _vectors(self, pieces: list[Window]) -> Array:
        texts = [piece.text for piece in pieces]
        return self._network.encode(texts, batch_size=len(texts), show_progress_bar=False)


def _settings(module: Any) -> list[Any]:
    old = getattr(module, "get_pooling_mode_str", lambda: None)  # before version 6
    pooling = getattr(module, "pooling_mode", None) or old()
    activation = type(getattr(module, "activation_function", None)).__name__
    return [type(module).__name__, pooling, getattr(module, "include_prompt", True), activation]


class _Images(_Batched):
    """The model's pooled output, or else its class token, with unit norm."""

    def __init__(self, files: Files, device: str | None) -> None:
        from transformers import AutoModel

        whole = _pretrained(AutoModel.from_pretrained, files, ["config.json"])
        network = getattr(whole, "vision_model", whole)  # as CLIP has
        if any("pooler." in name for name, _ in network.named_parameters()):
            network.pooler = None
        place = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        super().__init__(network.to(place))
        self.preparation = self._preparation = files.preparation()
        self.width = self._vectors(self._probes(self.preparation.sides[0])[:1]).shape[1]
        self.sha256 = fingerprint(_weights(network), vars(whole.config), self.preparation)

    def _probes(self, size: int) -> list[images.Picture]:
        return images.probes(size, self._preparation)

    def _vectors(self, pieces: list[images.Picture]) -> Array:
        pixels = torch.from_numpy(np.array([piece.pixels() for piece in pieces])).to(self._device)
        with torch.inference_mode():
            output = self._network(pixel_values=pixels)
            pooled = getattr(output, "pooler_output", None)
            rows = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
            return torch.nn.functional.normalize(rows).numpy(force=True)
