"""What the `PrivacyEncoder` of the reference and that of torch have in common."""

from typing import Any

from refimpl import checks
from refimpl.encoder.config import PrivacyEncoderConfig, checked_config
from refimpl.encoder.record import TrainedFor
from refimpl.encoder.serialisation import Serialisable


class EncoderBase(Serialisable):
    _trained_for: TrainedFor | None = None  # pickles hold it under this name
    vocab_size = 0  # older pickles have none

    @property
    def trained_for(self) -> TrainedFor | None:
        """The model and the noise that `train_encoder` trained these weights for, if it did."""
        return self._trained_for

    @trained_for.setter
    def trained_for(self, value: TrainedFor | None) -> None:
        self._trained_for = value

    def get_config(self) -> PrivacyEncoderConfig:
        """The keyword arguments that build this architecture again."""
        return self._architecture()

    def _configure(
        self,
        dim: int,
        hidden_dim: int,
        n_layers: int,
        seed: Any,
        use_skip: bool,
        identity: bool,
        vocab_size: int,
    ) -> None:
        self.dim, self.hidden_dim, self.n_layers = dim, hidden_dim, n_layers
        self.use_skip, self.identity_init, self.vocab_size = use_skip, identity, vocab_size
        self.seed = None if seed is None else checks.integer("seed", seed, minimum=0)
        self._architecture()

    def _architecture(self) -> PrivacyEncoderConfig:
        """The attributes are checked at each use, since they can be assigned."""
        return checked_config(
            self.dim,
            self.hidden_dim,
            self.n_layers,
            self.use_skip,
            self.identity_init,
            self.vocab_size,
        )
