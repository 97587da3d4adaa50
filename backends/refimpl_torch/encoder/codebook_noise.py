"""`CodebookNoise` as a module. The mechanism and its guarantee are the reference's."""

import json
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from refimpl.container import Contents
from refimpl.dispatch import to_host
from refimpl.encoder.codebook import noise
from refimpl.encoder.codebook.record import KIND, Codebook
from refimpl_torch.encoder.post_processor import require_floats


class CodebookNoise(nn.Module, noise.CodebookNoise):
    """`refimpl.CodebookNoise` as a module. It draws in eval mode too.

    It is ε-private between any two rows, and the same things are public as there. Gradients reach
    the post-processor, and never the input. The state dict holds the codebook, but not ε.

    Parameters
    ----------
    epsilon, size, seed
        As in `refimpl.CodebookNoise`.
    post_processor
        A module, such as a `PrivacyEncoder`, that is given the codewords and None for a mask.

    Examples
    --------
    >>> import torch, refimpl_torch
    >>> refimpl_torch.CodebookNoise(30.0).fit(torch.eye(3))(torch.tensor([0.1, 0.9, 0.2]))
    tensor([0., 1., 0.])
    """

    __module__ = "refimpl_torch"

    def __init__(
        self,
        epsilon: float | None,
        size: int | None = None,
        seed: int | None = None,
        *,
        post_processor: nn.Module | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if post_processor is not None and not isinstance(post_processor, nn.Module):
            raise TypeError(
                "post_processor must be an nn.Module, such as refimpl_torch.PrivacyEncoder, "
                f"not {post_processor!r}"
            )
        noise.CodebookNoise.__init__(self, epsilon, size, seed, post_processor=post_processor)

    def forward(self, input: Tensor) -> Tensor:
        """Replace each vector by a codeword, as `refimpl.CodebookNoise.forward` does."""
        require_floats(input)
        if input.is_meta:
            return input.new_empty(input.shape)
        output: Tensor = noise.CodebookNoise.forward(self, input)
        return output

    def extra_repr(self) -> str:
        return f"epsilon={self.epsilon}, size={self.size}"

    def get_extra_state(self) -> Tensor:
        """Bytes, so that every writer of state dicts takes it, and no cast rounds it."""
        if self._codebook is None:
            return torch.empty(0, dtype=torch.uint8)
        contents = self._codebook.contents()
        sections = np.frombuffer(json.dumps(contents.sections).encode(), np.uint8)
        data = safetensors.numpy.save({**contents.tensors, "sections": sections})
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        if not len(state):
            self._keep(None)
            return
        try:
            tensors = safetensors.numpy.load(to_host(state).tobytes())
            sections = json.loads(tensors.pop("sections").tobytes())
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ValueError(f"the state dict's codebook is damaged ({error!r})") from error
        self._keep(Codebook.of(Contents(KIND, tensors, sections, origin="the state dict")))

    def _like(self, output: Tensor, sent: Tensor) -> Tensor:
        return output.to(sent.dtype)
