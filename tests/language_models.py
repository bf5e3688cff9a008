"""Tiny random language models and their tokenizer, made without a network.

conftest.py offers them as the fixture `tiny_model`, and the real `distilgpt2` beside it.
"""

from pathlib import Path

import torch

DISTILGPT2 = "distilbert/distilgpt2"
FAMILIES = ("gpt2", "llama", "distilbert")
POSITIONS = 32
END, UNKNOWN, PAD, FIRST, SEPARATOR = "<end>", "<unk>", "<pad>", "<cls>", "<sep>"
_WORDS = (
    "the a this that my our and but or not very quite is was seems good bad great awful fine dull "
    "film book song meal day cat dog bird fish horse river hill town road house garden red green "
    "blue old new small large runs sleeps sings eats sees likes finds near over under with in on "
    "we they she he it today again never always slowly . , ! ?"
)
WORDS = _WORDS.split()
VOCABULARY = [END, UNKNOWN, PAD, FIRST, SEPARATOR, *WORDS]


def tiny_tokenizer(family="gpt2"):
    """One token a word. A causal family has an end token and no padding, as GPT-2 has."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    numbers = {word: number for number, word in enumerate(VOCABULARY)}
    core = Tokenizer(models.WordLevel(numbers, unk_token=UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": END}
    if family == "distilbert":
        core.post_processor = processors.TemplateProcessing(
            single=f"{FIRST} $A {SEPARATOR}",
            special_tokens=[(token, numbers[token]) for token in (FIRST, SEPARATOR)],
        )
        special = {"pad_token": PAD, "cls_token": FIRST, "sep_token": SEPARATOR}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token=UNKNOWN, model_max_length=POSITIONS, **special
    )


def tiny_config(family="gpt2", width=64, layers=2, dropout=0.0, **settings):
    import transformers

    shared = {"vocab_size": len(VOCABULARY), "max_position_embeddings": POSITIONS}
    shared |= {"num_hidden_layers": layers, "num_attention_heads": 4, "hidden_size": width}
    causal = {"bos_token_id": 0, "eos_token_id": 0}
    own = {
        "gpt2": causal | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
        "llama": causal
        | {"intermediate_size": 2 * width, "num_key_value_heads": 2, "attention_dropout": dropout},
        "distilbert": {"hidden_dim": 2 * width, "pad_token_id": VOCABULARY.index(PAD)}
        | dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout),
    }
    return transformers.AutoConfig.for_model(family, **shared | own[family] | settings)


def tiny_transformer(family="gpt2", classes=None, seed=0, **settings):
    """A classifier if it has `classes`, and otherwise with the head that it would pretrain with."""
    import transformers

    config = tiny_config(family, **settings)
    if classes:
        config.num_labels, auto = classes, transformers.AutoModelForSequenceClassification
    elif family == "distilbert":
        auto = transformers.AutoModelForMaskedLM
    else:
        auto = transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return auto.from_config(config)


def save_tiny(folder, family="gpt2", **settings):
    """Write a model and its tokenizer, as a folder that `from_pretrained` reads."""
    tiny_transformer(family, **settings).save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    return Path(folder)


def sentences(count, seed=0, shortest=3, longest=9):
    """Random words of the tiny vocabulary."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()
    drawn = (torch.randint(len(WORDS), (length,), generator=generator) for length in lengths)
    return [" ".join(WORDS[word] for word in words) for words in drawn]
