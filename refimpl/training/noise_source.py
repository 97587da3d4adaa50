"""Each noisy value is made once: by one worker, and never again after an interruption."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from array_api_compat import array_namespace, device

from refimpl.accounting.charges import Payment
from refimpl.data.exact import ExactSum, noisy_value
from refimpl.data.rows import Total
from refimpl.dispatch import Array, ProcessGroup, backend_of, constant, to_host
from refimpl.dispatch.transfer import beside
from refimpl.mechanisms import NoiseKey
from refimpl.training.checkpoint import Checkpoint
from refimpl.training.draws import Draw, Draws


class NoiseSource:
    """Only the leader holds the checkpoint, commits the payment, and draws noise."""

    def __init__(
        self,
        key: NoiseKey,
        workers: ProcessGroup,
        checkpoint: Checkpoint | None,
        like: Array,
        payment: Payment | None = None,
    ) -> None:
        self.draws, self._payment = Draws(key), payment or Payment()
        self._workers, self._checkpoint, self._like = workers, checkpoint, like
        self._recorded = workers.gather(0 if checkpoint is None else checkpoint.count())[0]
        # A sum on one worker's GPU would wait for ever for one on another's CPU.
        backend = backend_of(like)
        first, *others = workers.gather([backend.name, backend.on_accelerator(like)])
        self._alike = all(other == first for other in others)
        self._index = 0
        self._failure: Exception | None = None
        self.used = False
        """Whether anything may have been released."""

    def place(self, values: Array) -> Array:
        return constant(values, self._like)

    def publish_exact(
        self, name: str, spent: float, total: ExactSum, draw: Draw, unit: float
    ) -> Array:
        """(The workers' sum + the draw) · unit, on every worker, after one all-reduce.

        `spent` is the share of μ² gone, this one included.
        """
        if (values := self._replay(name, spent)) is not None:
            return constant(values, total.like)
        if self._workers.size == 1:
            value = noisy_value(*self._sum_and_noise(total, draw), unit, total.like)
        else:
            value = noisy_value(self._all_reduce(total, draw), 0, unit, total.like)
        self.used = True
        try:
            self._record(name, spent, value)
        except Exception as error:
            self._failure = error  # the others hear of it before anything more is released
            if self._workers.size == 1:
                raise
        return value

    def publish(
        self, name: str, spent: float, totals: Sequence[Total], noised: Callable[..., Array]
    ) -> Array:
        """`noised(*the workers' float sums, on the host)`, on every worker's device."""
        if (values := self._replay(name, spent)) is not None:
            return self.place(values)
        with self._workers.together():
            self._raise_failure()
            sums = [total() for total in totals]
        sums = [self._workers.sum(part) for part in sums]
        self.used = True

        def make() -> Array:
            self._payment.commit()
            return self._record(name, spent, noised(*sums))

        if self._workers.size == 1:
            return make()
        return self.place(self._workers.from_leader(lambda: to_host(make())))

    def finish(self) -> None:
        """Raise on every worker if one has failed."""
        with self._workers.together():
            self._raise_failure()

    def _sum_and_noise(self, total: ExactSum, draw: Draw) -> tuple[Array, Array]:
        self.draws.begin()
        own = total.take()
        self._payment.commit()
        return own, constant(self.draws.take(draw), own)

    def _all_reduce(self, total: ExactSum, draw: Draw) -> Array:
        """The leader's part carries the noise, and one more entry counts the failures."""
        xp, size = array_namespace(total.like), math.prod(total.shape)
        failures = xp.zeros(1, dtype=xp.int64, device=device(total.like))
        try:
            self._raise_failure()
            own = (
                xp.add(*self._sum_and_noise(total, draw))
                if self._workers.is_leader
                else total.take()
            )
            own = xp.concat([xp.reshape(own, (size,)), failures])
        except Exception as error:
            self._failure = error
            own = xp.ones(size + 1, dtype=xp.int64, device=device(total.like))
        summed = beside(self._workers.sum(own if self._alike else to_host(own)), failures)
        if int(summed[size]):
            self.finish()
        return xp.reshape(summed[:size], total.shape)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _record(self, name: str, spent: float, value: Array) -> Array:
        """On disk before anything that is released depends on it."""
        if self._checkpoint is not None:
            values = np.asarray(to_host(value))
            self._checkpoint.record(self._index - 1, name, spent, self.draws.position, values)
            self._payment.commit()
        return value

    def _replay(self, name: str, spent: float) -> Array | None:
        """Move on to the next release, and return it if the checkpoint holds it."""
        index, self._index = self._index, self._index + 1
        if index >= self._recorded:
            return None
        self.used = True

        def read() -> Array:
            assert self._checkpoint is not None
            values, position = self._checkpoint.replay(index, name, spent)
            self._payment.commit()
            self.draws.skip(position)
            return values

        return self._workers.from_leader(read)
