"""Tiny local text models, and texts for them."""

import numpy as np
import tokenizers
import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{i}" for i in range(24))]


def save_model(folder, causal, seed=0):
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "[UNK]"}
    if causal:  # like GPT-2, it adds no token and has none for padding
        config = transformers.GPT2Config(
            vocab_size=28, n_embd=8, n_layer=1, n_head=2, n_positions=12, eos_token_id=3
        )
        model = transformers.GPT2LMHeadModel(config)
    else:
        core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        special |= {"pad_token": "[PAD]", "sep_token": "[SEP]", "cls_token": "[CLS]"}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 12}
        config = transformers.BertConfig(
            vocab_size=28, num_hidden_layers=1, num_attention_heads=2, **sizes
        )
        model = transformers.BertModel(config)
    table = np.random.RandomState(seed).normal(size=(28, 8))
    model.get_input_embeddings().weight.data = torch.tensor(table / 2, dtype=torch.float32)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def write_inputs(folder):
    """Three tiny models, and texts whose first word is their label."""
    torch.manual_seed(0)
    save_model(folder / "bert", causal=False)
    save_model(folder / "gpt", causal=True)
    save_model(folder / "other", causal=False, seed=1)
    rng = np.random.RandomState(0)
    for name in ("train.csv", "test.csv"):
        texts = [[i % 3, *rng.geometric(0.3, rng.randint(1, 4)) % 20 + 3] for i in range(300)]
        lines = (f"{' '.join(f'w{word}' for word in text)},k{text[0]}\n" for text in texts)
        (folder / name).write_text("text,kind\n" + "".join(lines))
    return folder
