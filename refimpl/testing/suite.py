"""A subject's properties as a parametrised pytest function."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from refimpl.testing.conformance import check, properties_of


def pytest_suite(
    subject: str,
    implementation: Any,
    *,
    backend: str | Iterable[str] = "numpy",
    dtype: str | Iterable[str] = "float32",
    only: str | Iterable[str] | None = None,
    **settings: Any,
) -> Callable[..., None]:
    """One test for each property, backend and dtype. Assign it to a name that starts with `test_`.

    The other arguments are those of `check`. A property that cannot run is skipped, with the
    reason, and a note is a warning.
    """
    import pytest

    backends, dtypes = ([v] if isinstance(v, str) else list(v) for v in (backend, dtype))
    if not backends or not dtypes:
        raise ValueError("name at least one backend and one dtype")
    cases = [
        (backend, dtype, claim.name)
        for backend in backends
        for dtype in dtypes
        for claim in properties_of(subject, dtype, only)
    ]

    @pytest.mark.parametrize(("backend", "dtype", "name"), cases)
    def test(backend: str, dtype: str, name: str) -> None:
        report = check(subject, implementation, backend=backend, dtype=dtype, only=name, **settings)
        if report.failures:
            pytest.fail(str(report), pytrace=False)
        if report.not_run:
            pytest.skip(f"not run: {report.not_run[name]}")
        if report.notes:
            warnings.warn(str(report), stacklevel=1)

    return test
