"""A chat with tool calls, and templates that render or refuse it."""

from tank_runtime.text.calls.hermes import HERMES
from tank_runtime.text.calls.llama3 import LLAMA_3

WRITES = {
    HERMES: "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
    LLAMA_3: '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
}
CALLS = [{"id": id_, "type": "function", "function": {"name": "now", "arguments": "{}"}} for id_ in "ab"]
HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "reasoning_content": "Hmm", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "b", "content": "second"},
    {"role": "tool", "tool_call_id": "a", "content": "first"},
]


def template(refused="false", form=HERMES, shown="true", calls="m.tool_calls", tool="t | tojson"):
    return (
        f"{{% for t in tools or [] %}}{{{{ {tool} }}}}{{% endfor %}}{{% for m in messages %}}"
        "{% set before = messages[loop.index0 - 1] if loop.index0 else {} %}"
        f"{{% if {refused} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{% if {shown} %}}"
        "{{ m.role }}:{{ m.reasoning_content }} {{ m.content }}"
        f"{{% for c in {calls} %}}{WRITES[form]}{{% endfor %}}</s>{{% endif %}}{{% endfor %}}"
    )
