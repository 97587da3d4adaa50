import subprocess
import sys

import numpy as np
import pytest

from refimpl.testing import Field, check_jax, check_opacus

CLAIM = "one_record_moves_it_at_most_the_bound"
RECORD = Field((4,)), Field((), 0, 2, "int64")
MODES = ["hooks", "ghost"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def torch():
    pytest.importorskip("opacus")
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield torch


def private(torch, mode, *middle, criterion=None):
    import opacus

    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 5), *middle, nn.ReLU(), nn.Linear(5, 3))
    criterion, engine = criterion or nn.CrossEntropyLoss(), opacus.PrivacyEngine()
    model, optimizer, *wrapped, _ = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(torch.zeros(8, 4), batch_size=4),
        noise_multiplier=1.0,
        max_grad_norm=0.5,
        grad_sample_mode=mode,
    )
    return (model, optimizer, *(wrapped or [criterion])), engine


def properties(report):
    return [failure.property for failure in report.failures]


@pytest.mark.thorough(mode=["ghost"])
@pytest.mark.parametrize("mode", MODES)
def test_a_sound_model_passes_with_its_dropout(torch, mode):
    parts, _ = private(torch, mode, torch.nn.LayerNorm(5), torch.nn.Dropout(0.5))
    report = check_opacus(*parts, RECORD, examples=30)
    assert report.ok, str(report)
    assert not check_opacus(*parts, RECORD, examples=10, bound=0.49).safe


@pytest.mark.thorough(mode=["ghost"])
@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_is_found(torch, mode):
    norm = torch.nn.BatchNorm1d(5, affine=False, track_running_stats=False)
    parts, _ = private(torch, mode, norm)
    assert CLAIM in properties(check_opacus(*parts, RECORD, examples=30))


@pytest.mark.thorough(mode=["hooks"])
@pytest.mark.parametrize("mode", MODES)
def test_a_loss_that_mixes_examples_is_found(torch, mode):
    class AgainstTheBatch(torch.nn.CrossEntropyLoss):
        def forward(self, logits, y):
            return super().forward(logits - logits.mean(dim=0), y)

    parts, _ = private(torch, mode, criterion=AgainstTheBatch())
    report = check_opacus(*parts, RECORD, examples=30)
    assert properties(report) == [CLAIM]
    with pytest.raises(AssertionError, match="times the bound"):
        exec(
            report.failures[0].code,
            dict(zip(["model", "optimizer", "criterion"], parts, strict=True)),
        )


def test_a_wrong_ghost_norm_is_found(torch, monkeypatch):
    parts, _ = private(torch, "ghost")
    samplers, linear = parts[0].NORM_SAMPLERS, torch.nn.Linear
    right = samplers[linear]

    def without_the_bias(layer, *rest):
        norms = right(layer, *rest)
        return norms | {layer.bias: 0 * norms[layer.bias]}

    monkeypatch.setitem(samplers, linear, without_the_bias)
    assert properties(check_opacus(*parts, RECORD, examples=30)) == [CLAIM]


def test_a_loss_of_ones_own_is_used(torch):
    (model, optimizer, criterion), _ = private(torch, "hooks")

    def in_two_views(x, y):  # each example is clipped twice
        return criterion(model(torch.cat([x, x])), torch.cat([y, y]))

    report = check_opacus(model, optimizer, None, RECORD, loss=in_two_views, examples=30)
    assert report.failures[0].found == pytest.approx(1, rel=0.02)


@pytest.mark.thorough(mode=["hooks"], labels=[4])
@pytest.mark.thorough(mode=["ghost"], labels=[3])
@pytest.mark.parametrize("labels", [3, 4], ids=["sound", "raising"])
@pytest.mark.parametrize("mode", MODES)
def test_training_goes_on_as_if_there_had_been_no_check(torch, mode, labels):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(()))

        def forward(self, x):
            self.rows += len(x)
            return x

    def train(with_checks):
        def check():
            record = RECORD[0], Field((), 0, labels - 1, "int64")
            if with_checks:
                assert check_opacus(model, optimizer, criterion, record, examples=16).ok == (
                    labels == 3
                )

        torch.manual_seed(1)
        (model, optimizer, criterion), engine = private(torch, mode, Counting(), torch.nn.Dropout())
        for _ in range(2):
            optimizer.zero_grad()
            criterion(model(torch.randn(6, 4)), torch.arange(6) % 3).backward()
            check()
            optimizer.step()
        model.eval()
        check()
        assert not any(layer.training for layer in model.modules())
        gradients = [parameter.grad for parameter in model.parameters()]
        return model.state_dict(), gradients, engine.accountant.history, torch.rand(1)

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_objects_that_opacus_has_not_wrapped_are_refused(torch):
    (model, optimizer, criterion), _ = private(torch, "hooks")
    with pytest.raises(TypeError, match="make_private"):
        check_opacus(model, optimizer.original_optimizer, criterion, RECORD)
    with pytest.raises(ValueError, match="of this model"):
        check_opacus(torch.nn.Linear(4, 3), optimizer, criterion, RECORD)


@pytest.mark.thorough(fault=["batch norm", "mixing loss"])
@pytest.mark.parametrize("fault", [None, "batch norm", "mixing loss", "a norm for each leaf"])
def test_a_jax_function(fault):
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def clipped_gradient(params, x, y):
        def losses(params):
            z = (x - x.mean(0)) / (x.std(0) + 1e-3) if fault == "batch norm" else x
            logits = z @ params["w"] + params["b"]
            scores = jax.nn.log_softmax(logits, axis=0 if fault == "mixing loss" else 1)
            return -(scores * jax.nn.one_hot(y, 3)).sum(axis=1)

        each = jax.jacrev(losses)(params)
        squares = {name: (g.reshape(len(x), -1) ** 2).sum(1) for name, g in each.items()}
        if fault != "a norm for each leaf":
            squares = dict.fromkeys(each, sum(squares.values()))
        return {n: jnp.tensordot(1 / jnp.maximum(squares[n] ** 0.5, 1), each[n], 1) for n in each}

    params = {"w": jnp.sin(jnp.arange(12.0)).reshape(4, 3), "b": jnp.zeros(3)}
    report = check_jax(
        clipped_gradient, params, RECORD, 1, examples=60, min_records=2, max_records=3
    )
    assert properties(report) == ([CLAIM] if fault else [])
    assert report.safe == (fault is None)


def test_a_jax_function_may_read_values_and_donate_its_weights():
    jax = pytest.importorskip("jax")
    shrink = jax.jit(lambda w, factor: w * factor, donate_argnums=0)

    def eager(params, x):
        return shrink(params["w"], sum(min(abs(float(value)), 1) for value in np.asarray(x)))

    params = {"w": jax.numpy.ones(1), "name": "not an array"}
    assert check_jax(eager, params, (Field(()),), 1, examples=30, max_records=3).ok
    assert params["w"].tolist() == [1]


@pytest.mark.thorough
def test_the_oracle_loads_neither_library():
    code = "import sys, refimpl.testing; assert not {'torch', 'jax', 'opacus'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
