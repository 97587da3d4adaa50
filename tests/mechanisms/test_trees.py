import collections
import dataclasses

import numpy as np
import pytest
import scipy.sparse

import refimpl
from refimpl import NoiseKey, clip, clipped_sum, noisy

Pair = collections.namedtuple("Pair", "left right")


def test_a_tree_comes_back_with_its_containers_and_its_order(library):
    a, b, c = map(library.array, (1.0, 2.0, 3.0))
    found = clip({"z": Pair(a, [b, None]), "a": (), "m": collections.OrderedDict(k=c)}, 9)
    assert found == {"z": Pair(1, [2, None]), "a": (), "m": {"k": 3}}
    assert list(found) == ["z", "a", "m"]
    assert (type(found["z"]), type(found["m"])) == (Pair, collections.OrderedDict)


@pytest.mark.parametrize(
    "plain", [[], 2, [1, 2.5], ((1, 2), [3, 4]), [np.float32(1)], Pair(1, 2), range(3)], ids=repr
)
def test_plain_numbers_are_one_array(plain):
    np.testing.assert_array_equal(found := clip(plain, 9), np.asarray(plain))
    assert isinstance(found, np.ndarray)


def test_plain_numbers_inside_a_tree_are_leaves():
    (found,) = clip([{"w": [[1, 2]], "b": 3}])
    assert {name: x.shape for name, x in found.items()} == {"b": (), "w": (1, 2)}


def test_keys_that_print_alike_both_get_noise():
    found = noisy({float("nan"): np.zeros(1), float("nan"): np.zeros(2)}, 1, NoiseKey())
    assert [np.count_nonzero(x) for x in found.values()] == [1, 2]


def test_a_leaf_that_is_no_number_is_named():
    with pytest.raises(TypeError, match=r"x\['name'\] must hold real numbers"):
        clip({"w": np.ones(2), "name": "layer"})
    with pytest.raises(TypeError, match="x must hold real numbers"):
        clip(None)


def test_a_container_that_jax_knows_is_opened():
    jax = pytest.importorskip("jax")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        w: object
        b: object

    layer = Layer(jax.numpy.ones(2), jax.numpy.ones(1))
    assert noisy(layer, 1, NoiseKey()).b != 1
    assert [type(each) for each in noisy([layer, layer], 1, NoiseKey())] == [Layer, Layer]


def test_a_number_joins_the_library_of_the_arrays(library):
    clipped = clip([library.array(3.0), 4.0])
    np.testing.assert_allclose([library.host(x) for x in clipped], [0.6, 0.8], 1e-5)


def test_a_generator_is_refused_by_name():
    with pytest.raises(TypeError, match=r"x must hold real numbers.* it is a dict_values"):
        clip({"w": np.ones(2)}.values())


def test_masked_entries_are_clipped_and_noised_too():
    x = np.ma.array([[3.0, 4.0]], mask=[[0, 1]])
    np.testing.assert_allclose(refimpl.clip_rows(x), [[0.6, 0.8]])
    assert (refimpl.noisy(x, 1.0, refimpl.NoiseKey()) != x.data).all()


DENSE = np.float32([[0, 0], [6, 0], [0, 0], [0, 8]])


def embedding_gradient():
    """Row 1 is looked up twice, so its index stands twice."""
    torch = pytest.importorskip("torch")
    layer = torch.nn.Embedding(4, 2, sparse=True)
    (layer(torch.tensor([1, 3, 1])) * torch.tensor([[3, 0], [0, 8], [3, 0]])).sum().backward()
    assert not layer.weight.grad.is_coalesced()
    return layer.weight.grad


def of_jax():
    return pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(DENSE)


SPARSE = {
    "torch": embedding_gradient,
    "torch CSR": lambda: embedding_gradient().to_dense().to_sparse_csr(),
    "SciPy": lambda: scipy.sparse.coo_array(([3.0, 8, 3], ([1, 3, 1], [0, 1, 0])), (4, 2)),
    "SciPy's matrix of integers": lambda: scipy.sparse.dok_matrix(DENSE.astype(int)),
    "JAX": of_jax,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", SPARSE)
@pytest.mark.parametrize("in_tree", [False, True])
def test_a_sparse_gradient_is_clipped_as_its_dense_copy_and_noised_everywhere(kind, in_tree):
    def result(function, *arguments):
        x = SPARSE[kind]()
        return np.asarray(function([x], *arguments)[0] if in_tree else function(x, *arguments))

    np.testing.assert_allclose(result(clip), DENSE / 10, rtol=1e-6)
    np.testing.assert_allclose(result(clipped_sum, 7), [6, 7], rtol=1e-6)
    noised = result(noisy, 1, NoiseKey(0))
    np.testing.assert_allclose(noised, noisy(DENSE, 1, NoiseKey(0)), rtol=1e-6)
    assert noised.all()


def test_a_sparse_array_too_large_to_hold_densely_is_refused():
    with pytest.raises(MemoryError, match="a dense copy of x"):
        noisy(scipy.sparse.coo_array((10**8, 10**8)), 1, NoiseKey())


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_tree_under_a_transform_gets_the_eager_draw_and_keeps_its_derivatives(name):
    module = pytest.importorskip(name)
    xp, transforms = (module, module.func) if name == "torch" else (module.numpy, module)

    def total(x):
        tree = noisy({"b": x[:2], "a": xp.ones(3, dtype=xp.float16), "c": 2 * x}, 1.0, NoiseKey(0))
        return tree["a"].sum() + tree["b"].sum() + tree["c"].sum()

    value, slope = transforms.jvp(total, (xp.ones(3),), (xp.ones(3),))
    assert (value, slope) == (total(xp.ones(3)), 8)
    np.testing.assert_array_equal(transforms.grad(total)(xp.ones(3)), [3, 3, 2])


def test_leaves_that_share_a_draw_share_no_noise_and_keep_their_dtypes():
    tree = {"b": np.zeros((40, 25), np.float32), "a": np.zeros(1000), "c": np.zeros((), "f2")}
    found = noisy(tree, 2.0, NoiseKey(0))
    described = [[(k, x.shape, x.dtype) for k, x in each.items()] for each in (tree, found)]
    assert described[0] == described[1]
    covariance = np.cov(found["a"], found["b"].ravel())
    np.testing.assert_allclose(covariance, 4 * np.eye(2), atol=0.5)
