"""Which strings are text, and how byte-level vocabularies write them."""

from ...errors import RequestError

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


def byte_level_spelling(text: str | bytes) -> str:
    """How a byte-level vocabulary writes `text`."""
    return "".join(_CHARACTER_OF[byte] for byte in (text.encode() if isinstance(text, str) else text))


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise RequestError(f"Expected text, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text is not valid Unicode at character {error.start}.") from None
