"""Trains the tokenizer of a model that starts from scratch."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from edgefl_models.spec import TOKENIZER_FILE, Role, Vocabulary

SPECIAL_TOKENS = ["[PAD]", "[START]", "[END]", "[MASK]"]
PAD, START, END, MASK = range(4)
MAX_TOKENS = 8192


def write_tokenizer(folder: Path, texts: list[str], role: Role, size: int) -> Vocabulary:
    """Byte-pair encoding, so no text is unknown. Without texts, each byte is a token.

    Ties between merges go by token id. With a fixed alphabet and no subword prefix, ids do not
    depend on a hash table's order, so the same texts give the same tokenizer.
    """
    tokenizer = Tokenizer(models.BPE())
    if role == "encoder":
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=role != "decoder")
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A [END]", pair="$A [END] $B:1 [END]:1", special_tokens=[("[END]", END)]
    )
    trainer = BpeTrainer(
        vocab_size=min(size, MAX_TOKENS),
        min_frequency=2,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    return Vocabulary(size=tokenizer.get_vocab_size(), pad=PAD, start=START, end=END, mask=MASK)
