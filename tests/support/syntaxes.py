"""Small chat templates that write thoughts and calls as each family does, and a vocabulary for them."""

import collections
import itertools
from typing import NamedTuple

import numpy as np

from support.toys import write_tokenizer
from tank_runtime import load_tokenizer

EOS = 2
_JSON = "{{ c.arguments | tojson }}"
_OBJECT = '{"name": "{{ c.name }}", "arguments": ' + _JSON
_BARE = "{{ v if v is string or v is boolean else v | tojson }}"
_GEMMA = """{% macro put(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}\
{% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}{{ "," * (not loop.last) }}{% endfor %}{{ "}" }}\
{% elif v is sequence %}[{% for x in v %}{{ put(x) }}{{ "," * (not loop.last) }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_OPEN, _CLOSE, _BEGIN, _SEP, _END = DEEPSEEK = [
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
]
_DSML = "\uff5cDSML\uff5c"
KIMI = [
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end")
]


class Syntax(NamedTuple):
    #: Jinja for the call `c`, and the text before, between and after calls.
    call: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    special: tuple = ()
    head: str = ""

    @property
    def calls(self):
        return (
            f"{self.opening}{{% for c in calls %}}{self.call}"
            f"{{{{ {self.separator!r} * (not loop.last) }}}}{{% endfor %}}{self.closing}"
        )

    def template(self, prompt="", lists=True):
        return (
            self.head
            + "{% for t in tools or [] %}{{ t.function.description }}{% endfor %}" * lists
            + "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }} {{ m.content }}"
            + "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') %}"
            + f"{self.calls}{{% endif %}}</s>{{% endfor %}}"
            + f"{{% if add_generation_prompt %}}assistant:{prompt}{{% endif %}}"
        )


def _each(pair, separator=""):
    between = f"{{{{ {separator!r} * (not loop.last) }}}}"
    return "{% for k, v in c.arguments.items() %}" + pair + between + "{% endfor %}"


SYNTAXES = {
    "hermes": Syntax("<tool_call>\n" + _OBJECT + "}\n</tool_call>", separator="\n"),
    "qwen3.5": Syntax(
        "<tool_call>\n<function={{ c.name }}>\n"
        + _each("<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        separator="\n",
    ),
    "glm": Syntax(
        "<tool_call>{{ c.name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE + "</arg_value>")
        + "</tool_call>",
        special=("<tool_call>", "<arg_value>", "</arg_value>"),
    ),
    "glm 4.5": Syntax(
        "<tool_call>{{ c.name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _BARE + "</arg_value>\n")
        + "</tool_call>",
        separator="\n",
    ),
    "minimax m2": Syntax(
        '<invoke name="{{ c.name }}">\n'
        + _each('<parameter name="{{ k }}">' + _BARE + "</parameter>\n")
        + "</invoke>\n",
        "<minimax:tool_call>\n",
        closing="</minimax:tool_call>",
    ),
    "kimi k2": Syntax(
        KIMI[2] + "functions.{{ c.name }}:{{ loop.index0 }}" + KIMI[3] + _JSON + KIMI[4],
        KIMI[0],
        "",
        KIMI[1],
        KIMI,
    ),
    "nemotron nano 2": Syntax(_OBJECT + "}", "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "lfm2": Syntax(
        "{{ c.name }}(" + _each("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "granite 3": Syntax(_OBJECT + "}", "<|tool_call|>[", ", ", "]", ("<|tool_call|>",)),
    "nemo": Syntax(_OBJECT + "}", "[TOOL_CALLS][", ", ", "]", ("[TOOL_CALLS]",)),
    "mistral 7b": Syntax(_OBJECT + "}", "[TOOL_CALLS] [", ", ", "]", ("[TOOL_CALLS]",)),
    "ministral 3": Syntax("[TOOL_CALLS]{{ c.name }}[ARGS]" + _JSON, special=("[TOOL_CALLS]", "[ARGS]")),
    "mistral small 3.2": Syntax(
        "[TOOL_CALLS]{{ c.name }}[CALL_ID]123456789[ARGS]" + _JSON,
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "olmo 3": Syntax(
        "{{ c.name }}(" + _each("{{ k }}={{ v | tojson }}", ", ") + ")",
        "<function_calls>",
        "\n",
        "</function_calls>",
    ),
    "gemma 4": Syntax(
        "<|tool_call>call:{{ c.name }}{{ put(c.arguments) }}<tool_call|>",
        special=("<|tool_call>", "<tool_call|>", '<|"|>'),
        head=_GEMMA,
    ),
    "deepseek v3.1": Syntax(_BEGIN + "{{ c.name }}" + _SEP + _JSON + _END, _OPEN, "", _CLOSE, DEEPSEEK),
    "deepseek v3.2": Syntax(
        f'<{_DSML}invoke name="{{{{ c.name }}}}">\n'
        + _each(
            f'<{_DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">'
            f"{{{{ v if v is string else v | tojson }}}}</{_DSML}parameter>\n"
        )
        + f"</{_DSML}invoke>\n",
        f"<{_DSML}function_calls>\n",
        closing=f"</{_DSML}function_calls>",
        special=(_DSML,),
    ),
    "deepseek v3": Syntax(
        _BEGIN + "function" + _SEP + "{{ c.name }}\n```json\n" + _JSON + "\n```" + _END, _OPEN, "\n", _CLOSE
    ),
}


def write_vocabulary(folder, template, special=(), plain=()):
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(template)
    backend = load_tokenizer(folder).backend
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(plain))
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def allowed_tokens(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")).tolist()


def follow(matcher, tokenizer, text, markup):
    """The longest tokens of `text` that the masks offer, or None unless they allow it all and then EOS."""

    by_piece = collections.defaultdict(list)
    for token in range(tokenizer.backend.get_vocab_size()):
        by_piece[markup[token].encode() if token in markup else tokenizer.piece(token)].append(token)
    rest, tokens, longest = text.encode(), [], max(map(len, by_piece))
    while rest:
        candidates = (
            (size, token) for size in range(longest, 0, -1) for token in by_piece.get(rest[:size], ())
        )
        size, token = next(((s, t) for s, t in candidates if matcher.mask[t // 8] >> t % 8 & 1), (0, None))
        if token is None:
            return None
        tokens.append(token)
        matcher.accept(token)
        rest = rest[size:]
    return tokens if EOS in allowed_tokens(matcher) else None


def cut_up(text, rng):
    cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text)))), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(cuts)]
