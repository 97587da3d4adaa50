"""A vector is a function of its own text or image, and of the recorded model."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from refimpl import Embedder, TextCodebook

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
SentenceTransformer = pytest.importorskip("sentence_transformers").SentenceTransformer
Image = pytest.importorskip("PIL.Image")

WORDS = list("abcdefgh")
TEXTS = [" ".join(np.random.default_rng(i).choice(WORDS, 3 * i % 37)) for i in range(24)]
# No size is a multiple of a vector's lanes.
SIZES = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2}
PIXELS = np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype=np.uint8)


def save(folder, config, seed=0, dtype=torch.float32):
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModel.from_config(config)
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def text_model(folder, kind="bert", **options):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS]))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder, model_max_length=48)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 12, "intermediate_size": 50, "max_position_embeddings": 50, **SIZES}
    sizes["hidden_dim"] = 50
    return save(folder, transformers.AutoConfig.for_model(kind, pad_token_id=1, **sizes), **options)


def image_model(folder, kind="dinov2"):
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 24}))
    config = transformers.AutoConfig.for_model(kind, image_size=20 + 4 * (kind == "vit"), **SIZES)
    config.patch_size, config.intermediate_size = 4, 50
    return save(folder, config)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    return Embedder(image_model(tmp_path_factory.mktemp("dino")), device="cpu").fit()


@pytest.mark.parametrize("precision", ["int8", "int16", "float32"])
def test_other_texts_change_no_bit(bert, precision):
    embed = Embedder(bert, precision=precision)
    alone = np.vstack([embed([text]) for text in TEXTS])
    assert_array_equal(embed(["a " * 60, *TEXTS])[1:], alone, strict=True)
    assert len(np.unique(alone, axis=0)) == len(set(TEXTS))


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2", "intfloat/e5-small-v2"])
def test_a_real_model_gives_the_same_bits_in_any_company(name, precision):
    lines = Path(__file__).read_text(encoding="utf-8").splitlines()[:60]
    embed = Embedder(name, precision=precision)
    vectors, order = embed(lines), np.random.default_rng(0).permutation(len(lines))
    assert_array_equal(np.vstack([embed([line]) for line in lines]), vectors)
    assert_array_equal(embed(["so " * 700, *np.array(lines)[order]])[1:], vectors[order])
    cosines = np.sum(vectors * SentenceTransformer(embed.fit().record_["name"]).encode(lines), 1)
    assert cosines.mean() > {"int8": 0.98, "int16": 0.9999}[precision]


@pytest.mark.parametrize("kind", ["bert", "roberta", "mpnet", "distilbert", "electra"])
def test_the_vectors_are_those_of_sentence_transformers(tmp_path, kind):
    folder = text_model(tmp_path, kind, dtype=torch.bfloat16)
    expected = SentenceTransformer(folder, device="cpu").float().encode(TEXTS)
    embed = Embedder(folder, device="cpu").fit()
    assert (embed.record_["precision"] == "float32") == (kind == "electra")
    assert_allclose(embed(TEXTS), expected, atol=0.1)
    if kind != "electra":
        assert_allclose(Embedder(folder, precision="int16")(TEXTS), expected, atol=2e-3)
        assert_allclose(Embedder(folder, precision="int8")(TEXTS), expected, atol=0.1)


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture(scope="module")
def pooled(bert, tmp_path_factory):
    SentenceTransformer(bert).save(folder := str(tmp_path_factory.mktemp("pooled")))
    return folder


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "cls"}),
        ("1_Pooling/config.json", {"pooling_mode": "max"}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}),
        ("config_sentence_transformers.json", {"truncate_dim": 5}),
        ("config.json", {"hidden_act": "relu"}),
    ],
)
def test_a_setting_is_followed_and_is_in_the_hash(pooled, tmp_path, file, values):
    change((folder := shutil.copytree(pooled, tmp_path / "copy")) / file, **values)
    texts = ["a B c", "H h"]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    assert_allclose(Embedder(folder, device="cpu")(texts), expected, atol=0.1)
    with pytest.raises(ValueError, match="other weights"):
        Embedder(folder, record=Embedder(pooled, precision="float32").fit().record_).fit()


@pytest.mark.parametrize("precision", ["int16", "float32"])
def test_the_hash_covers_the_order_of_layers(bert, tmp_path, precision):
    model = transformers.AutoModel.from_pretrained(bert)
    model.encoder.layer = model.encoder.layer[::-1]
    model.save_pretrained(folder := shutil.copytree(bert, tmp_path / "copy"))
    with pytest.raises(ValueError, match="other weights"):
        Embedder(folder, record=Embedder(bert, precision=precision).fit().record_).fit()


def test_the_hash_covers_a_batch_norms_statistics(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    record = Embedder(save(tmp_path, config)).fit().record_
    model = transformers.AutoModel.from_pretrained(tmp_path).train()
    model(torch.rand(2, 3, 8, 8))
    model.save_pretrained(copy := tmp_path / "copy")
    with pytest.raises(ValueError, match="other weights"):
        Embedder(copy, record=record).fit()


@pytest.mark.parametrize("repository", ["tiny", "sentence-transformers--tiny"])
def test_a_name_needs_no_owner(pooled, tmp_path, monkeypatch, repository):
    shutil.copytree(pooled, (cached := tmp_path / f"models--{repository}") / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    vectors = [Embedder(name, precision="int16")(TEXTS[:2]) for name in ("tiny", pooled)]
    assert_array_equal(*vectors)


def test_a_model_with_outliers_does_not_get_int8(bert, tmp_path, monkeypatch):
    monkeypatch.setattr("refimpl_cpu.transformer.INSTRUCTIONS", "AVX-VNNI")
    monkeypatch.setattr("refimpl_cpu.transformer.PROBES", TEXTS[1:5])
    plain, spiked = (shutil.copytree(bert, tmp_path / name) for name in ("plain", "spiked"))
    model = transformers.AutoModel.from_pretrained(bert)
    model.embeddings.LayerNorm.bias.data[0] = 300
    model.save_pretrained(spiked)
    found = [Embedder(name, device="cpu").fit().record_["precision"] for name in (plain, spiked)]
    assert found == ["int8", "int16"]


@pytest.mark.parametrize("leaks", [False, True])
def test_a_gpu_takes_full_batches_of_one_length_unless_they_leak(
    bert, tmp_path, monkeypatch, leaks
):
    expected, batches, encode = (
        Embedder(bert, precision="float32")(TEXTS[:4]),
        [],
        SentenceTransformer.encode,
    )

    def spy(self, texts, **options):
        batches.append(texts)
        return encode(self, texts, **options) + leaks * (len(set(texts)) - 1)

    embed = Embedder(shutil.copytree(bert, tmp_path / "copy"), precision="float32").fit()
    monkeypatch.setattr("refimpl_torch.embedding._GPUS", ("cpu",))
    monkeypatch.setattr(SentenceTransformer, "encode", spy)
    assert_allclose(embed(TEXTS[:4]), expected, atol=1e-5)
    assert len(batches[-1]) == (1 if leaks else 32)
    assert all(len({len(text.split()) for text in texts}) == 1 for texts in batches)


@pytest.mark.parametrize("precision", ["int16", "float32"])
def test_a_long_text_is_read_whole(bert, precision):
    embed, halves = Embedder(bert, precision=precision), ["a b c " * 10, "d e f " * 10]
    whole, mean = embed(["".join(halves).strip()])[0], embed(halves).mean(axis=0)
    assert_allclose(whole / np.linalg.norm(whole), mean / np.linalg.norm(mean), atol=1e-6)
    with pytest.raises(ValueError, match="text 1 has 1,000,001 characters"):
        embed(["a", "a" * 1_000_001])


def test_a_missing_text_is_an_empty_one(bert):
    pd = pytest.importorskip("pandas")
    assert len(np.unique(Embedder(bert)(["", None, np.nan, pd.NA]), axis=0)) == 1
    assert Embedder(bert)([]).shape == (0, 36)


@pytest.mark.parametrize(
    "given", ["a text", [1.5], np.zeros((3, 2)), PIXELS, [PIXELS], [Path("a")]]
)
def test_what_is_no_list_of_texts_is_refused(bert, given):
    with pytest.raises((TypeError, ValueError), match="text"):
        Embedder(bert)(given)


def test_paths_are_not_embedded_as_texts(bert, tmp_path):
    (path := tmp_path / "cat.JPG").touch()
    for embed, names in (
        (Embedder(bert), ["a.png", "b.png", "c"]),
        (Embedder(bert).fit(), [str(path)]),
    ):
        with pytest.raises(ValueError, match="paths of images"):
            embed(names)
    assert len(Embedder(bert, images=False)(["see a.png"])) == 1


def test_a_bare_name_gives_the_vectors_of_earlier_formats(bert, tmp_path):
    texts, model = [*TEXTS[:4], "a b " * 60], SentenceTransformer(bert, device="cpu")
    embed = Embedder(record=bert, device="cpu")
    assert_array_equal(embed(texts), [model.encode([text])[0] for text in texts])
    assert embed.fit().record_ == bert
    with pytest.raises(ValueError, match="another embedder"):
        Embedder(tmp_path, record=bert)(texts)


def test_a_stored_codebook_reads_a_long_text_as_it_did(bert, tmp_path):
    from dataclasses import replace

    public, long = ["a " * 40, "h " * 40], "a " * 50 + "h " * 500
    codebook = TextCodebook(40.0, 2, embedder=bert).fit(public)
    codebook.save(tmp_path / "book")
    assert TextCodebook.load(tmp_path / "book", 40.0, embedder=bert).send(long) == public[1]
    codebook._keep(replace(codebook._fitted(), in_windows=False))
    assert codebook.send(long) == public[0]


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_a_record_takes_a_copy_and_refuses_another_model(tmp_path, precision):
    first = Embedder(folder := text_model(tmp_path / "model"), precision=precision).fit()
    record, vectors = json.loads(json.dumps(first.record_)), first(TEXTS[:3])
    SentenceTransformer(folder).save(copy := str(tmp_path / "copy"))
    assert_array_equal(Embedder(copy, record=record)(TEXTS[:3]), vectors)
    pooling = Path(copy, "1_Pooling/config.json")
    pooling.write_text(json.dumps({"word_embedding_dimension": 36, "pooling_mode": "cls"}))
    text_model(tmp_path / "model", seed=1)
    for other in (
        Embedder(record=record),
        Embedder(copy, record=record),
        pickle.loads(pickle.dumps(first)),
    ):
        with pytest.raises(ValueError, match="other weights"):
            other(TEXTS)


@pytest.mark.parametrize("change", [{"precision": "int4"}, {"name": 3}, {"revision": "../.."}])
def test_a_malformed_record_is_refused(bert, change):
    with pytest.raises(ValueError, match="no embedder's record"):
        Embedder(record=Embedder(bert).fit().record_ | change)(TEXTS)


def test_a_models_own_code_is_not_run(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    (folder / "modules.json").write_text('[{"name": "0", "path": "", "type": "own.Module"}]')
    with pytest.raises(ValueError, match="never run"):
        Embedder(folder).fit()


def test_a_model_is_loaded_once_and_is_never_copied(bert, monkeypatch):
    embed = Embedder(bert).fit()
    monkeypatch.setattr("refimpl_cpu.transformer.load", None)
    pickled = pickle.dumps(embed)
    assert len(pickled) < 1000
    for same in pickle.loads(pickled), clone(embed), Embedder(record=embed.record_):
        assert_array_equal(same(TEXTS), embed(TEXTS))


def test_it_is_a_step_of_a_pipeline(bert):
    X, y = np.array([["a a"], ["h h"]], dtype=object), [0, 1]
    columns = make_column_transformer((Embedder(bert), [0]))
    assert make_pipeline(columns, LogisticRegression()).fit(X, y).score(X, y) == 1
    assert len(columns.get_feature_names_out()) == 36


def test_other_images_change_no_bit(dino):
    images = [PIXELS[: 1 + i % 9, :i] for i in range(1, 15)] + [PIXELS.repeat(9, axis=0)]
    alone = np.vstack([dino([image]) for image in images])
    assert_array_equal(dino(images), alone)
    assert_allclose(Embedder(dino.name, precision="float32")(images), alone, atol=1e-3)


def test_another_network_for_images_runs_in_float32(tmp_path):
    embed = Embedder(image_model(tmp_path, "vit")).fit()
    assert embed.record_["precision"] == "float32"
    assert_allclose(np.linalg.norm(embed([PIXELS, PIXELS[..., 0]]), axis=1), 1, rtol=1e-5)


def test_an_image_is_read_as_a_viewer_shows_it(dino, tmp_path):
    colour, grey = Image.fromarray(PIXELS), PIXELS[..., 0]
    hidden = np.dstack([PIXELS, 255 * (grey > 99)]).astype(np.uint8)
    (turned := Image.Exif())[0x0112] = 6
    cases = {
        "plain.png": (colour, {}, PIXELS),
        "turned.png": (colour.rotate(90, expand=True), {"exif": turned}, PIXELS),
        "grey.png": (Image.fromarray(grey), {}, np.dstack([grey] * 3)),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, grey),
        "palette.gif": (colour.quantize(), {}, colour.quantize().convert("RGB")),
        "print.tiff": (colour.convert("CMYK"), {}, PIXELS),
        "clear.png": (Image.fromarray(hidden), {}, np.where(hidden[..., 3:], PIXELS, 255)),
    }
    for name, (image, options, shown) in cases.items():
        image.save(path := tmp_path / name, **options)
        with Image.open(path) as opened:
            assert_array_equal(dino([path, str(path), opened]), dino([shown] * 3), name)


def test_a_broken_or_huge_image_is_refused_by_name(dino, tmp_path):
    Image.fromarray(PIXELS).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:200])
    (tmp_path / "words.png").write_text("no image")
    (tmp_path / "huge.pgm").write_text("P5 9000 9000 255 ")
    for name in ("cut.png", "words.png", "huge.pgm", "absent.png"):
        with pytest.raises(ValueError, match=name + ".*limit" * (name == "huge.pgm")):
            dino([PIXELS, tmp_path / name])
    with pytest.raises(TypeError, match=r"image 1 must be .* uint8"):
        dino([PIXELS, PIXELS / 255])
