"""`audit_encoder`: how much a host can read, and how much utility is left, at each noise scale."""

import itertools
import math
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from refimpl import checks
from refimpl.dispatch import Array
from refimpl.embedding import checked_texts
from refimpl.encoder.audit_report import AuditReport
from refimpl.encoder.codebook_noise import checked_labels
from refimpl_torch.text.client import EncoderOrPath, load_trained
from refimpl_torch.text.frozen_model import PathLike, load_model
from refimpl_torch.text.learned_attackers import load_language_model
from refimpl_torch.text.measurements import Auditor, Corpus

_CODEBOOK_EPSILONS = (4.0, 8.0, 12.0)
_LARGEST_SIGMA = 1e12
_USUAL_OVERLAP = 0.05  # different people do write the same short texts


@torch.inference_mode(False)  # the attackers are trained, whatever the caller's mode
def audit_encoder(
    encoders: EncoderOrPath | list[EncoderOrPath] | None,
    texts: Iterable[str],
    public_texts: Iterable[str],
    *,
    labels: Any = None,
    public_labels: Any = None,
    sigmas: Iterable[float] | None = None,
    pooled_sigmas: Iterable[float] = (0.01, 0.05, 0.1, 0.15, 0.25, 0.5),
    codebook_epsilons: Iterable[float] | None = None,
    language_model: PathLike | None = None,
    beam_width: int = 8,
    model: PathLike | None = None,
    task: str | None = None,
    limit: int = 1000,
    steps: int = 600,
    delta: float = 1e-5,
    device: str | torch.device = "cpu",
    seed: int | None = None,
    progress: bool = False,
) -> AuditReport:
    """Measure the share of tokens that a host can recover, and the utility that is left.

    A better attacker may exist, so a low share proves nothing. The report is not private.

    Parameters
    ----------
    encoders
        An encoder from `train_encoder`, its file, or a list of these. Each σ uses the one that
        was trained nearest to it. With None the noise alone is audited: pass `model` and `sigmas`.
    texts, public_texts
        The texts to attack, and others that the attackers and the classifier learn from.
    labels, public_labels
        A class for each of those texts. With them, utility is a classifier's accuracy.
    sigmas
        The noise on tokens. By default the encoders' own; for one, 0.6, 1 and 1.6 times its own.
    pooled_sigmas
        The noise on a sentence encoder's pooled embedding, to compare with. It may be empty.
    codebook_epsilons
        The ε of each `refimpl.CodebookNoise` to compare with. By default 4, 8 and 12, or none if
        `pooled_sigmas` is empty. With labels, each is fitted both with and without them.
    language_model, beam_width
        The name or folder of a causal language model, with any tokenizer, and the readings of a
        text that a beam search with it keeps. It must take a cache and position ids, as GPT-2
        does, and sees its last 256 tokens. This attacker is stronger, and far slower.
    model, task
        As in `train_encoder`. By default those that the first encoder was trained for.
    limit, steps, delta
        The most texts to attack, an attacker's training steps, and the δ at which ε is given.
    device, seed, progress
        As in `train_encoder`.

    Returns
    -------
    AuditReport
        Its `per_token`, `pooled` and `codebook` hold a result for each σ or ε, in rising order,
        and `side_by_side` compares them; `help` of a result names its fields. It prints as tables,
        and has `plot` and `to_dict`.

    Examples
    --------
    >>> from refimpl_torch import audit_encoder
    >>> texts, public_texts = ["My card is late."], ["Where is my card?"]
    >>> report = audit_encoder("encoder.safetensors", texts, public_texts)  # doctest: +SKIP
    >>> leak = {result.sigma: result.strongest for result in report.per_token}  # doctest: +SKIP
    """
    sigmas, pooled_sigmas = _levels("sigmas", sigmas), _levels("pooled_sigmas", pooled_sigmas)
    epsilons = _levels("codebook_epsilons", codebook_epsilons)
    if max([0, *sigmas, *pooled_sigmas]) > _LARGEST_SIGMA:
        raise ValueError(f"a sigma must be at most {_LARGEST_SIGMA:g}, or its square overflows")
    beam_width = checks.integer("beam_width", beam_width, 1)
    limit, steps = checks.integer("limit", limit, 1), checks.integer("steps", steps, 1)
    delta = checks.probability("delta", delta)
    seed = None if seed is None else checks.integer("seed", seed, minimum=0)
    texts, public_texts = checked_texts(texts), checked_texts(public_texts, "public text")
    if "" in texts or "" in public_texts:
        raise ValueError("an empty text cannot be audited; drop it, and its label")
    # The sample is spread evenly, since texts are often sorted by their label.
    rows = np.linspace(0, len(texts) - 1, min(limit, len(texts))).round().astype(int)
    if labels is not None or public_labels is not None:
        labels, public_labels = _class_indices(
            checked_labels("labels", labels, len(texts), "text")[rows],
            checked_labels("public_labels", public_labels, len(public_texts), "public text"),
        )

    if not isinstance(encoders, list | tuple):
        encoders = [] if encoders is None else [encoders]
    loaded = [load_trained(encoder, device) for encoder in encoders]
    if loaded:
        model, task = model or loaded[0][1].model, task or loaded[0][1].task
    elif not sigmas or model is None:
        raise ValueError("pass an encoder, or both model and sigmas")
    frozen = load_model(model, task, device)
    if frozen.task != "sentence":
        if labels is not None or epsilons:
            raise ValueError(f"a label or a codebook needs a sentence encoder, not {frozen.name!r}")
        pooled_sigmas = []
    reader = None if language_model is None else load_language_model(language_model, device)
    by_sigma = {}
    for encoder, trained_for in loaded:
        frozen.check_match(trained_for)
        if trained_for.sigma in by_sigma:
            raise ValueError(f"two encoders have sigma {trained_for.sigma:g}; audit them apart")
        by_sigma[trained_for.sigma] = encoder
    factors = (1.0,) if len(by_sigma) > 1 else (0.6, 1.0, 1.6)
    sigmas = sigmas or sorted(own * factor for own in by_sigma for factor in factors)

    public = Corpus(frozen.vocabulary.tokenise(public_texts, "cut"), public_labels)
    test = Corpus(frozen.vocabulary.tokenise([texts[row] for row in rows], "cut"), labels)
    known = {tuple(text.ids.tolist()) for text in public.texts}
    overlap = sum(tuple(text.ids.tolist()) in known for text in test.texts)
    if overlap > _USUAL_OVERLAP * len(rows):
        warnings.warn(
            f"{overlap} of the {len(rows)} audited texts are among the public texts, so both the "
            "leak and the utility will be higher than on new texts",
            stacklevel=3,
        )
    if codebook_epsilons is None and pooled_sigmas and len(known) > 1:
        epsilons = list(_CODEBOOK_EPSILONS)
    bar = partial(tqdm, leave=False, disable=not progress)
    auditor = Auditor(frozen, public, test, reader, beam_width, delta, steps, seed, progress)

    # The codebooks come first, since they can refuse the public texts.
    settings = list(itertools.product((False,) if labels is None else (False, True), epsilons))
    codebook = [auditor.codebook(eps, labelled) for labelled, eps in bar(settings, "codebooks")]
    per_token = []
    for sigma in bar(sigmas, "noise on tokens"):
        nearest = min(by_sigma, key=lambda own: abs(math.log(own / sigma)), default=sigma)
        per_token.append(auditor.tokens(sigma, by_sigma.get(nearest)))
    return AuditReport(
        model=frozen.name,
        texts=len(rows),
        tokens=sum(auditor.lengths),
        text_length=auditor.text_length,
        delta=delta,
        utility=auditor.measure,
        clean_utility=auditor.utility(auditor.clean),
        per_token=per_token,
        pooled=[auditor.pooled(sigma) for sigma in bar(pooled_sigmas, "pooled noise")],
        codebook=codebook,
        blind=auditor.blind() if pooled_sigmas or epsilons else None,
        language_model=reader.name if reader else None,
    )


def _levels(name: str, levels: Iterable[float] | None) -> list[float]:
    if levels is None:
        return []
    if not isinstance(levels, Iterable):
        raise TypeError(f"{name} must be a list of numbers, not {levels!r}")
    return sorted({checks.positive(f"each of {name}", level) for level in levels})


def _class_indices(labels: Array, public_labels: Array) -> tuple[Array, Array]:
    classes, public_indices = np.unique(public_labels, return_inverse=True)
    index = {label: i for i, label in enumerate(classes.tolist())}
    if unknown := [label for label in labels.tolist() if label not in index]:
        raise ValueError(f"a text has the label {unknown[0]!r}, but no public text has")
    return np.array([index[label] for label in labels.tolist()]), public_indices
