"""Trains the tokenizer of a model that starts from scratch."""

import re
from collections.abc import Callable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from edgefl_models.spec import TOKENIZER_FILE, Role, Vocabulary

SPECIAL_TOKENS = ["[PAD]", "[START]", "[END]", "[MASK]"]
PAD, START, END, MASK = range(4)
MAX_TOKENS = 8192

# What a reader takes for a plain space, and what a reader does not see at all.
_SPACES = "\u00a0\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_INVISIBLE = "\u00ad\u200b\u2060\ufeff"


def write_tokenizer(folder: Path, texts: list[str], role: Role, size: int) -> Vocabulary:
    """Byte-pair encoding, so no text is unknown. Without texts, each byte is a token.

    Ties between merges go by token id. With a fixed alphabet and no subword prefix, ids do not
    depend on a hash table's order, so the same texts give the same tokenizer.
    """
    tokenizer = Tokenizer(models.BPE())
    if role == "encoder":
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
        if not texts or any(map(re.compile(f"[{_SPACES}{_INVISIBLE}]").search, texts)):
            _normalize_spaces(tokenizer, lambda _: True)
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


def normalize_unlearned_spaces(tokenizer: Tokenizer) -> None:
    """Reads a no-break space, or its like, as a plain one, unless the vocabulary has learned it.

    Left as stray bytes, it would also take the token of the word that follows it.
    """
    if tokenizer.get_vocab_size() == len(SPECIAL_TOKENS) + 256:
        return  # without merges, nothing shows what the model has learned
    learned = "".join(tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size()))
    _normalize_spaces(tokenizer, lambda character: character not in learned)


def _normalize_spaces(tokenizer: Tokenizer, chosen: Callable[[str], bool]) -> None:
    steps = [
        normalizers.Replace(Regex(f"[{characters}]"), plain)
        for kind, plain in ((_SPACES, " "), (_INVISIBLE, ""))
        if (characters := "".join(filter(chosen, kind)))
    ]
    if tokenizer.normalizer is not None:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
