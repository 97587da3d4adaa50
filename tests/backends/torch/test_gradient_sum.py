"""`clipped_gradient_sum` is `clipped_sum` of the gradients that it does not build."""

import copy

import numpy as np
import pytest

import refimpl
from refimpl.testing import Field, check_sensitivity

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from refimpl_torch import clipped_gradient_sum  # noqa: E402


class Tangled(nn.Module):
    """A layer that is used twice, one that is unused, and an input that is changed in place."""

    def __init__(self):
        super().__init__()
        self.twice, self.unused, self.last = nn.Linear(6, 6), nn.Linear(2, 2), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(self.twice(self.twice(x).tanh()) + self.twice.weight[0])


class Centred(nn.Linear):
    """In a batch, it would mix the examples."""

    def forward(self, x):
        return super().forward(x + x.mean(0))


class Words(nn.Module):
    """It has padding, and takes a derivative of its own."""

    def __init__(self):
        super().__init__()
        self.words, self.last = nn.Embedding(2, 1, padding_idx=0), nn.Linear(6, 3)

    def forward(self, x):
        words = (x > 0).long()
        rows = (self.words(words) + torch.embedding(self.words.weight, words, 1))[..., 0]
        return torch.func.grad(lambda x: self.last(x).sin().sum())(x + rows)[:, :3]


def repeated():
    layer, tied = nn.Linear(6, 6), nn.Linear(6, 6)
    tied.weight = layer.weight
    return nn.Sequential(layer, nn.Tanh(), layer, tied)


def frozen():
    return nn.Sequential(nn.Linear(6, 4).requires_grad_(False), nn.Linear(4, 3, bias=False))


MODELS = {
    "plain": lambda: nn.Sequential(nn.Linear(6, 19), nn.ReLU(inplace=True), nn.Linear(19, 3)),
    "tokens": lambda: nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 1), nn.Flatten()),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 2, 3), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 3)
    ),
    "float64": lambda: nn.Linear(6, 3).double(),
    "centred": lambda: Centred(6, 3),
    "tangled": Tangled,
    "frozen": frozen,
    "words": Words,
    "repeated": repeated,
}
LOSS = nn.functional.cross_entropy


def by_definition(model, x, y, bound):
    weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}

    def loss(weights, x, y):
        return LOSS(torch.func.functional_call(model, weights, x[None]), y[None])

    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
    return refimpl.clipped_sum(gradients, bound)


@pytest.fixture(params=["compiled", "as on a GPU"])
def kernels(request, monkeypatch):
    refimpl.clip([1.0])  # the first call is the reference's
    if request.param != "compiled":
        monkeypatch.setattr("refimpl_torch.clipping._is_plain", lambda x: False)


@pytest.mark.parametrize("name", MODELS)
def test_it_sums_the_clipped_gradients(name, kernels):
    torch.manual_seed(0)
    model = MODELS[name]()
    x, y = torch.randn(600, 6).to(next(model.parameters()).dtype), torch.randint(3, (600,))
    expected = by_definition(copy.deepcopy(model), x, y, 1.5)
    with torch.no_grad():
        found = clipped_gradient_sum(model, LOSS, x, y, 1.5)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    none = clipped_gradient_sum(model, LOSS, x[:0], y[:0], 1.5)
    torch.testing.assert_close(none, {name: 0 * total for name, total in found.items()})


def test_no_example_moves_it_past_the_bound(kernels):
    layer = nn.Linear(3, 2)

    def total(x, errors):
        return clipped_gradient_sum(layer, lambda out, e: (out * e).sum(), x, errors, 0.01)

    record = Field((3,)), Field((2,))
    assert check_sensitivity(total, record, 0.01, backend="torch", examples=150).passed
    for size, other in ((1e30, 1e-40), (1e-40, 3e38), (3e38, 3e38), (1e19, 1e19)):
        sums = total(torch.full((1, 3), size), torch.full((1, 2), other)).values()
        assert np.hypot.reduce(torch.cat([x.ravel() for x in sums]).double().numpy()) <= 0.01


def test_bad_input_is_named(kernels):
    model, x, y = nn.Linear(2, 2), torch.tensor([[1, 2], [np.inf, 0]]), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="example 1 has a NaN"):
        clipped_gradient_sum(model, LOSS, x, y, 1.0)
    with pytest.raises(ValueError, match="2 examples but y has 1"):
        clipped_gradient_sum(model, LOSS, x, y[:1], 1.0)
    with pytest.raises(ValueError, match="one number"):
        clipped_gradient_sum(model, lambda output, y: output, x, y, 1.0)


def test_the_loss_may_use_the_weights():
    model, x, y = nn.Linear(2, 2), torch.ones(3, 2), torch.zeros(3)
    sums = clipped_gradient_sum(model, lambda out, y: model.bias.sum(), x, y, 10.0)
    torch.testing.assert_close(sums["bias"], torch.full((2,), 3.0))
    kept = model.bias
    with pytest.raises(ValueError, match="bias is used through a reference"):
        clipped_gradient_sum(model, lambda out, y: kept.sum(), x, y, 10.0)


def test_a_model_whose_gradients_would_be_wrong_is_refused():
    hooked, x, y = nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2), torch.tensor([0])
    hooked[0].register_full_backward_hook(lambda *_: None)
    for model, cause in (hooked, "0 has a backward hook"), (nn.Linear(2, 2, dtype=complex), "real"):
        with pytest.raises(ValueError, match=cause):
            clipped_gradient_sum(model, LOSS, x, y, 1.0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("trained", [True, False])
def test_no_example_changes_the_weights(trained):
    words = nn.Embedding(3, 2, max_norm=0.01).requires_grad_(trained)
    model, before = nn.Sequential(words, nn.Linear(2, 2)), words.weight.clone()
    with pytest.raises((ValueError, RuntimeError), match=r"changes 0\.weight|vmap"):
        clipped_gradient_sum(model, LOSS, torch.tensor([1, 2]), torch.tensor([0, 1]), 1.0)
    assert torch.equal(words.weight, before)
