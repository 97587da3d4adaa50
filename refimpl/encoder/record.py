"""What an encoder's file holds. Every backend reads and writes it through this module."""

from dataclasses import asdict, dataclass
from typing import Any

from refimpl import checks
from refimpl.container import Contents, reading
from refimpl.dispatch import Array
from refimpl.encoder.config import (
    PrivacyEncoderConfig,
    check_weights,
    checked_config,
    weight_shapes,
)

KIND = "PrivacyEncoder"
OPTIMISER_PREFIX = "optimiser/"  # marks the tensors that a checkpoint holds beside the weights
TASKS = ("sentence", "causal")
_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class TrainedFor:
    """The host's model, and the noise that the encoder expects."""

    model: str
    task: str
    table_sha256: str  # the hash of the model's token embeddings
    sigma: float
    max_norm: float

    def __post_init__(self) -> None:
        checks.positive("sigma", self.sigma)
        checks.positive("max_norm", self.max_norm)
        if self.task not in TASKS or not isinstance(self.model, str):
            raise ValueError(f"unknown task or model: {self.task!r}, {self.model!r}")


@dataclass(frozen=True)
class SavedEncoder:
    """It is checked when made, before anything of the size that it declares is allocated."""

    config: dict[str, Any]  # a subclass may have added keys, and weights
    weights: dict[str, Array]
    dtype: str
    device: str
    trained_for: TrainedFor | None

    def __post_init__(self) -> None:
        given = {"vocab_size": 0, **self.config}
        config = checked_config(*(given[key] for key in PrivacyEncoderConfig.__annotations__))
        if config["n_layers"] > len(self.weights):
            raise ValueError("there are fewer weights than layers")
        shapes = weight_shapes(config)
        check_weights({name: w for name, w in self.weights.items() if name in shapes}, shapes)
        if self.dtype not in _DTYPES or not isinstance(self.device, str):
            raise ValueError(f"unknown dtype or device: {self.dtype!r}, {self.device!r}")

    def contents(self) -> Contents:
        report = None if self.trained_for is None else asdict(self.trained_for)
        placement = {"dtype": self.dtype, "device": self.device}
        sections = {"config": self.config, "placement": placement, "report": report}
        return Contents(KIND, dict(self.weights), sections)

    @classmethod
    def of(cls, contents: Contents) -> "SavedEncoder":
        with reading(contents, KIND):
            placement, report = contents.sections["placement"], contents.sections["report"]
            tensors = contents.tensors.items()
            return cls(
                dict(contents.sections["config"]),
                {name: value for name, value in tensors if not name.startswith(OPTIMISER_PREFIX)},
                placement["dtype"],
                placement["device"],
                None if report is None else TrainedFor(**report),
            )
