"""Constraints on a reply: grammars in llguidance's Lark, and the token masks that enforce them."""
