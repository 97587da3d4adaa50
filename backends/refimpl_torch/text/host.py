"""The frozen model that someone else hosts, reached through `inputs_embeds`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from refimpl.encoder.record import TrainedFor
from refimpl_torch.backend import usable_device
from refimpl_torch.text.vocabulary import Tokens, Vocabulary, like_lengths

_BATCH_TOKENS = 1024


class Host(ABC):
    task: str

    def __init__(self, name: str, model: nn.Module, core: Any, tokenizer: Any, limit: int) -> None:
        self.name, self.model = name, model.eval().requires_grad_(False)
        embedding = core.get_input_embeddings()
        # Through the layer, since some models scale its output.
        table = embedding(torch.arange(len(embedding.weight), device=embedding.weight.device))
        limit = min(limit, getattr(core.config, "max_position_embeddings", None) or limit)
        self.vocabulary = Vocabulary(tokenizer, table, limit)

    @abstractmethod
    def distortion(self, vectors: Tensor, clean: Tensor, attention: Tensor) -> Tensor:
        """How far the outputs on `vectors` are from those on `clean`; about 1 when ruined."""

    @abstractmethod
    def _answer(self, vectors: Tensor, attention: Tensor) -> Sequence[Tensor]:
        """For each text of a batch, the rows that it adds to `answers`."""

    @torch.no_grad()
    def answers(self, texts: Sequence[Tokens], private: Tensor | None = None) -> Tensor:
        """`private` replaces the embeddings of the texts' private tokens, in order."""
        own = None if private is None else private.split([int(t.private.sum()) for t in texts])
        found: dict[int, Tensor] = {}
        for members in like_lengths(texts, range(len(texts)), _BATCH_TOKENS):
            batch = self.vocabulary.pad([texts[i] for i in members])
            replaced = None if own is None else torch.cat([own[i] for i in members])
            answers = self._answer(self.vocabulary.embed(batch, replaced), batch.attention)
            found.update(zip(members, answers, strict=True))
        return torch.cat([found[i] for i in range(len(texts))])

    def check_match(self, trained_for: TrainedFor) -> None:
        if trained_for.table_sha256 != self.vocabulary.sha256:
            raise ValueError(
                f"the token embeddings of {self.name!r} are not those that the encoder was "
                f"trained for, from {trained_for.model!r}"
            )


class SentenceHost(Host):
    """Its answer is a text's embedding, at unit norm."""

    task = "sentence"

    def distortion(self, vectors: Tensor, clean: Tensor, attention: Tensor) -> Tensor:
        found, wanted = self._outputs(vectors, attention), self._outputs(clean, attention)
        errors = (
            (a - b).square().sum() / b.square().sum() for a, b in zip(found, wanted, strict=True)
        )
        return torch.stack(list(errors)).mean()

    def _answer(self, vectors: Tensor, attention: Tensor) -> Sequence[Tensor]:
        return list(self._outputs(vectors, attention)[0][:, None])

    def _outputs(self, vectors: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model({"inputs_embeds": vectors, "attention_mask": attention.long()})
        pooled = nn.functional.normalize(outputs["sentence_embedding"], dim=1)
        return pooled, outputs["token_embeddings"][attention]


class CausalHost(Host):
    """Its answer is the likeliest next token, at each position."""

    task = "causal"

    def distortion(self, vectors: Tensor, clean: Tensor, attention: Tensor) -> Tensor:
        found, wanted = (self._logits(v, attention).log_softmax(1) for v in (vectors, clean))
        return nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True)

    def _answer(self, vectors: Tensor, attention: Tensor) -> Sequence[Tensor]:
        guesses: Sequence[Tensor] = torch.split(
            self._logits(vectors, attention).argmax(1), attention.sum(1).tolist()
        )
        return guesses

    def _logits(self, vectors: Tensor, attention: Tensor) -> Tensor:
        outputs = self.model(
            inputs_embeds=vectors, attention_mask=attention.long(), use_cache=False
        )
        logits: Tensor = outputs.logits[attention]
        return logits


def load_host(name: str, task: str | None, device: Any = "cpu") -> Host:
    """From the Hugging Face hub or a folder, in float32. None of the model's own code is run."""
    device = usable_device(device)
    with _loading(name):
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder, not a sentence encoder or a causal model")
        generates = any(a.endswith(("CausalLM", "LMHeadModel")) for a in config.architectures or ())
        if task == "causal" or (task is None and generates):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False
            ).to(device)
            return CausalHost(name, model, model, tokenizer, tokenizer.model_max_length)

        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(
            name, device=str(device), trust_remote_code=False, model_kwargs={"dtype": torch.float32}
        )
        return SentenceHost(name, model, model[0].auto_model, model.tokenizer, model.max_seq_length)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"cannot load a text model ({error}); install refimpl with its [text] extra"
        ) from error
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name!r}: {error}") from error
