"""A folder's tokenizer.json, and decoding token by token that never splits a character."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.generation.export_files import TOKENIZER, read_text

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CONTEXT = 8
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""A byte-level vocabulary spells each visible byte as itself, and the others in order from U+0100."""


class Tokenizer:
    """It neither pads nor truncates, whatever the file says. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        if (text := read_text(folder, TOKENIZER)) is None:
            raise ModelError(f"there is no {TOKENIZER} beside its .xml file; copy in the exporter's whole folder")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:
            raise ModelError(f"{TOKENIZER} is malformed: {str(error)[:300]}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._is_byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.size = self._tokenizer.get_vocab_size()

    def encode(self, text: str | tuple[str, str], add_special_tokens: bool = True) -> tokenizers.Encoding:
        first, second = (text, None) if isinstance(text, str) else text
        try:
            return self._tokenizer.encode(first, second, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the text: {str(error)[:300]}") from None

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def find_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def spell(self, token: int) -> bytes:
        """Return the bytes that one token stands for, which may be part of a character."""
        piece = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level and set(piece) <= _BYTE_OF_LETTER.keys():
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


class Detokenizer:
    """It gives each new token's text. Unlike the library's DecodeStream, it can give up what it holds at the end.

    New tokens are decoded after the last ones that gave text, as a decoder drops the space at the start of a text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        """With a prompt, the text continues it. Without one, the text stands alone."""
        self._tokenizer = tokenizer
        endings = (list(prompt[-length:]) for length in range(1, _LONGEST_CONTEXT + 1))
        self._context = next(
            (ids for ids in endings if (text := tokenizer.decode(ids)) and text[0] != _REPLACEMENT), []
        )
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        """Return the text that this token completes, which is empty in the middle of a character."""
        if token in self._tokenizer.special_ids:
            return ""
        self._pending.append(token)
        text = self.decode_pending()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def decode_pending(self) -> str:
        """Return the text of the tokens that are held back. Bytes that make no character become U+FFFD."""
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._pending)
        return text[len(before) :] if text.startswith(before) else self._tokenizer.decode(self._pending)
