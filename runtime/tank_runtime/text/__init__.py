"""Text to tokens and back: tokenizers, chats, tool calls, grammars and the readers of replies."""
