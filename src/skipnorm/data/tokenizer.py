"""Learn or load a tokenizer, and turn texts into token ids."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from skipnorm.errors import UserError, first_line

LEARNED = ("word", "bpe")  # both give the same ids on every run, which WordPiece does not
UNKNOWN = "[UNK]"
CHUNK_CHARACTERS = 2_000_000
# A Chinese character, a word with its apostrophes, or a mark other than the commonest punctuation.
_TOKEN = r"""\p{Han}|[\w&&\P{Han}]+(?:['’]\w+)*|[^\w\s,.\-()"':;]"""


def learn_tokenizer(kind: str, vocabulary: int, chunks: Iterable[list[str]]) -> Tokenizer:
    model, trainer = (
        (models.WordLevel, trainers.WordLevelTrainer) if kind == "word" else (models.BPE, trainers.BpeTrainer)
    )
    tokenizer = Tokenizer(model(unk_token=UNKNOWN))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex("<br ?/?>"), " "), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_TOKEN), behavior="removed", invert=True)
    tokenizer.train_from_iterator(chunks, trainer(vocab_size=vocabulary, special_tokens=[UNKNOWN], show_progress=False))
    return tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    """From a tokenizer.json, or by its name on the Hugging Face Hub."""
    try:
        tokenizer = Tokenizer.from_file(name) if Path(name).is_file() else Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises plain Exceptions
        raise UserError(
            f"Cannot load data.tokenizer={name} ({first_line(error)}). "
            "Give word, bpe, the path of a tokenizer.json or a name on the Hub."
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[np.ndarray]:
    return [np.array(text.ids, np.int32) for text in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def in_chunks(texts: Iterable[str], most: int = 1_000) -> Iterator[list[str]]:
    """Lists of a bounded size. While it works, the tokenizer needs a hundred bytes for each character."""
    chunk: list[str] = []
    characters = 0
    for text in texts:
        chunk.append(text)
        characters += len(text)
        if len(chunk) == most or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def truncate(tokens: np.ndarray, max_length: int) -> np.ndarray:
    """Fill a quarter of the room from the start and the rest from the end, where a review gives its verdict."""
    if len(tokens) <= max_length:
        return tokens
    head = max_length // 4
    return np.concatenate([tokens[:head], tokens[head - max_length :]])
