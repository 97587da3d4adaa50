import copy
import io
import pickle

import numpy as np
import pytest

import refimpl

torch = pytest.importorskip("torch")
import refimpl_torch  # noqa: E402

X = torch.from_numpy(np.random.default_rng(0).normal(size=(40, 4)).astype("float32"))


def fitted(epsilon=2.0, kind=refimpl_torch.CodebookNoise, **arguments):
    return kind(epsilon, size=30, **arguments).fit(X)


def test_the_module_makes_the_references_choices_in_eval_mode_and_under_autocast():
    expected = fitted(kind=refimpl.CodebookNoise, seed=0)(X.numpy())
    with torch.autocast("cpu"):
        assert (fitted(seed=0).eval()(X).numpy() == expected).all()
    with refimpl.use_backend("torch"):
        assert (fitted(kind=refimpl.CodebookNoise, seed=0)(X.numpy()) == expected).all()
    assert fitted()(X.to("meta")).is_meta


def test_gradients_reach_the_post_processor_and_not_the_input():
    x = X.clone().requires_grad_()
    assert not fitted(kind=refimpl.CodebookNoise)(x).requires_grad
    module = fitted(post_processor=refimpl_torch.PrivacyEncoder(4, 8))
    with torch.inference_mode():
        module(X)
    module(x).square().sum().backward()
    assert x.grad is None
    assert module.post_processor.proj_down.weight.grad.any()
    assert not torch.func.grad(lambda x: module(x).sum())(X).any()


@pytest.mark.thorough(kind=[refimpl.CodebookNoise])
@pytest.mark.parametrize("kind", [refimpl.CodebookNoise, refimpl_torch.CodebookNoise])
def test_a_transform_draws_afresh_or_raises(kind):
    noise = fitted(kind=kind)
    compiled = torch.compile(lambda x: noise(x) * 1, backend="eager")
    outputs = [compiled(X), compiled(X), *torch.vmap(noise)(torch.stack([X, X]))]
    assert len({each.numpy().tobytes() for each in outputs}) == 4
    assert np.isin(torch.stack(outputs), noise.codewords_).all()
    with pytest.raises(RuntimeError, match="share noise"):
        torch.vmap(noise, randomness="same")(X)
    with pytest.raises(RuntimeError, match="frozen in"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda x: noise(x))(X)


def test_the_state_dict_and_the_file_hold_the_codebook_but_not_epsilon(tmp_path):
    source, file = fitted(30.0).half(), io.BytesIO()
    torch.save(source.state_dict(), file)
    source.save(tmp_path / "codebook")
    own = refimpl_torch.CodebookNoise(2.0, seed=0)
    own.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    opened = refimpl_torch.CodebookNoise.load(tmp_path / "codebook", 2.0, seed=0)
    for module in (copy.deepcopy(own), pickle.loads(pickle.dumps(own)), own, opened):
        assert torch.equal(module(X), fitted(seed=0)(X))
