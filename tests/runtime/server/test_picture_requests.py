"""Pictures in each protocol and in Python, as far as the request that the engine gets."""

import base64
import contextlib
import dataclasses
import http.server
import json
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from support.picture_files import data_url, noise, picture_part, saved
from support.scripted import HI, TOOLS
from support.served import OTHER_KEY, call, chat, message, post, respond, scripted_server
from support.syntaxes import write_vocabulary
from tank_runtime import cli
from tank_runtime.bundle.tower import Tower
from tank_runtime.completions.options import as_chat
from tank_runtime.completions.pictures import CallersPictures
from tank_runtime.errors import OptionError, RequestError
from tank_runtime.media import fetching, reading
from tank_runtime.server import pictures as server_pictures
from tank_runtime.server.workers.pool import Workers
from tank_runtime.text.chat.prompting import Prompter
from tank_runtime.text.tokenization.loading import load_tokenizer

SPECIAL = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
TOWER = Tower("qwen3_vl", 320, 4, 2, processor={"min_pixels": 1})
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
PARTS = "{% for p in m.content %}{{ '" + PLACEHOLDER + "' if p.type == 'image' else p.text }}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
WIDE, TALL = noise(24, 8), noise(8, 16, 1)
CHAT = "/v1/chat/completions"


def template(content):
    calls = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:"
        + content
        + calls
        + "</s>{% endfor %}"
    )


def shown(text):
    return text.replace("<|vision_start|>", "[").replace("<|image_pad|>", "#").replace("<|vision_end|>", "]")


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/go": 302, "/loop": 307, "/absent": 404}.get(path, 200))
        self.send_header("Location", target or self.path)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while path in ("/endless", "/slow"):
                self.wfile.write(bytes(1 << 20 if path == "/endless" else 1))
                time.sleep(0.05 * (path == "/slow"))
            self.wfile.write(saved(WIDE) if path != "/page" else b"<html>SECRET")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two servers on this machine. Only the first is allowed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "*")
        servers = [stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host)) for _ in "ab"]
        for server in servers:
            server.asked, server.name = [], f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            stack.callback(server.shutdown)
        yield servers


@pytest.fixture(scope="module")
def served(tmp_path_factory, hosts):
    options = {"tower": TOWER, "special": SPECIAL, "allowed_media_domains": (hosts[0].name,)}
    with scripted_server(tmp_path_factory.mktemp("pictures"), template(EITHER), **options) as served:
        yield served


def assert_read(served, text, *images):
    request = served.requests[-1]
    assert text in shown(served.prompt())
    assert [each.start for each in request.pictures] == list(
        np.flatnonzero(np.equal(request.prompt, 321)) + 1
    )
    assert all(
        np.array_equal(each.pixels, image) for each, image in zip(request.pictures, images, strict=True)
    )


def test_chat_completions_takes_pictures_from_the_user_and_from_tools(served):
    made = {"id": "c", "type": "function", "function": {"name": "say", "arguments": "{}"}}
    wide = {"type": "image_url", "image_url": {"url": data_url(saved(WIDE)), "detail": "low"}}
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "1"}, wide, {"type": "text", "text": "2"}, wide],
        },
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c", "content": [wide | {"image_url": data_url(saved(TALL))}]},
    ]
    reply = chat(served, call("say", {"a": "b"}), messages=messages, tools=TOOLS)
    assert reply.choices[0].message.tool_calls[0].function.name == "say"
    assert_read(served, "user:1[###]2[###]</s>", WIDE, WIDE, TALL)
    assert shown(served.prompt()).endswith("tool:[##]</s>")
    counted = post(served, "/tokenize", {"messages": messages, "tools": TOOLS})[1]
    assert (
        counted["tokens"] == list(served.requests[-1].prompt)
        and counted["count"] == reply.usage.prompt_tokens
    )


def test_responses_takes_pictures_and_screenshots(served):
    wide, tall = ({"type": "input_image", "image_url": data_url(saved(each))} for each in (WIDE, TALL))
    first = respond(served, "ok", input=[{"role": "user", "content": [wide | {"detail": "auto"}]}])
    items = [
        {"type": "function_call", "call_id": "c", "name": "say", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_text", "text": "a"}, tall],
        },
        {"type": "computer_call", "call_id": "d", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "d", "output": wide | {"type": "computer_screenshot"}},
    ]
    respond(served, "ok", input=items, previous_response_id=first.id)
    assert_read(served, "tool:a[##]</s>", WIDE, TALL, WIDE)
    uploaded = {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}
    assert "no image_url" in post(served, "/v1/responses", uploaded)[1]["error"]["message"]


def test_messages_takes_image_blocks(served, hosts):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(TALL)).decode()}
    tall, text = {"type": "image", "source": source}, {"type": "text", "text": "a"}
    linked = {"type": "image", "source": {"type": "url", "url": f"http://{hosts[0].name}/wide.png"}}
    document = {"type": "document", "title": "T", "source": {"type": "content", "content": [text, tall]}}
    messages = [
        {"role": "user", "content": [linked, text, text, document]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "say", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [text, tall]}]},
    ]
    message(served, "ok", stream=True, messages=messages, max_tokens=5)
    assert_read(served, "user:[###]a\na\nT\na[##]</s>", WIDE, TALL, TALL)
    counted = served.claude.messages.count_tokens(model="toy", messages=messages)
    assert counted.input_tokens == len(served.requests[-1].prompt)


def test_a_bad_picture_is_a_400_that_names_it(served, tmp_path):
    (path := tmp_path / "local.png").write_bytes(file := saved(WIDE))
    good = picture_part(data_url(file))
    for url, why in [
        (str(path), "not a data URL"),
        (path.as_uri(), "not a data URL"),
        ("data:image/png;base64,*", "not valid base64"),
        (data_url(b"text"), "not a PNG"),
        (data_url(file[:-50]), "damaged"),
        (data_url(saved(noise(402, 2))), "200 times"),
    ]:
        status, reply = post(served, CHAT, asking(good, picture_part(url)))
        assert status == 400 and reply["error"]["message"].startswith("Picture 2: ")
        assert why in reply["error"]["message"]
    assert "256 pictures" in post(served, CHAT, asking(*[good] * 257))[1]["error"]["message"]
    # The pixels of this one are missing, which only decoding would find.
    large = picture_part(data_url(saved(noise(1000, 1000))[:100]))
    assert post(served, CHAT, asking(large))[1]["error"]["code"] == "context_length_exceeded"
    assert post(served, CHAT, asking(good, {"type": "text", "text": PLACEHOLDER}))[0] == 200
    assert_read(served, "[###]", WIDE)


def test_a_picture_is_decoded_once_for_each_client(served, monkeypatch):
    decoded, decode = [], Workers.decode
    monkeypatch.setattr(Workers, "decode", lambda *given: decoded.append(given) or decode(*given))
    body = asking(*[picture_part(data_url(saved(noise(8, 8, 5))))] * 2)
    assert [(post(served, CHAT, body)[0], len(decoded)) for _ in "ab"] == [(200, 1)] * 2
    assert (post(served, CHAT, body, key=OTHER_KEY)[0], len(decoded)) == (200, 2)


def test_the_pixels_of_all_requests_have_a_limit(served, monkeypatch):
    body, pictures = asking(picture_part(data_url(saved(WIDE)))), served.service._jobs._pictures
    assert pictures._room == server_pictures._HELD_BYTES
    for room, status in ((24 * 8 * 3 - 1, 429), (24 * 8 * 3, 200)):
        monkeypatch.setattr(pictures, "_room", room)
        assert post(served, CHAT, body)[0] == status and pictures._room == room


def test_only_allowed_hosts_are_asked_even_after_a_redirect(served, hosts, tmp_path):
    allowed, other = (f"http://{host.name}" for host in hosts)
    assert post(served, CHAT, asking(picture_part(f"{allowed}/go?/go?/é a.png")))[0] == 200
    assert_read(served, "[###]", WIDE)
    (path := tmp_path / "local.png").write_bytes(saved(WIDE))
    for url, why in [
        (f"{other}/a.png", "--allowed-media-domains"),
        (f"{allowed}/go?{other}/a.png", "--allowed-media-domains"),
        (f"{allowed}/go?/go?//{hosts[1].name}/a.png", "--allowed-media-domains"),
        (f"{allowed}@{hosts[1].name}/a.png", "plain http"),
        (f"{other}#@{hosts[0].name}/a.png", "--allowed-media-domains"),
        (f"{allowed}/go?ftp://{hosts[0].name}/a.png", "plain http"),
        (f"{allowed}/go?{path.as_uri()}", "status 302"),
        (f"{allowed}/loop", "status 307"),
        (f"{allowed}/absent", "status 404"),
        (f"{allowed}/page", "not a PNG"),
        (f"{allowed}/endless", f"{reading.MOST_BYTES >> 20} MiB"),
    ]:
        status, reply = post(served, CHAT, asking(picture_part(url)))
        assert status == 400 and why in reply["error"]["message"] and "SECRET" not in json.dumps(reply), url
    assert not hosts[1].asked


def test_a_slow_host_is_given_up(served, hosts, monkeypatch):
    for module in (fetching, server_pictures):
        monkeypatch.setattr(module, "FETCH_SECONDS", 0.2)
    status, reply = post(served, CHAT, asking(picture_part(f"http://{hosts[0].name}/slow")))
    assert status == 400 and "0.2 s" in reply["error"]["message"]


def test_a_host_must_be_named_exactly():
    """No request is sent here."""
    hosts = fetching.AllowedHosts(["Images.example", "other.example:443"])
    for url in ("http://images.example:81/a", "HTTPS://IMAGES.example?a", "https://other.example/"):
        hosts.check(url)
    for host in ("a.images.example", "images.example.a", "other.example", "images.example\\@a", "", "a\n"):
        with pytest.raises(RequestError):
            hosts.check(f"http://{host}/images.example")
    with pytest.raises(RequestError, match="allowed-media-domains"):
        fetching.AllowedHosts([]).check("http://images.example/")
    for name in ("*", "https://images.example", ""):
        with pytest.raises(OptionError):
            fetching.AllowedHosts([name])


def test_python_takes_paths_and_pillow_images(served, hosts, tmp_path):
    (path := tmp_path / "wide.png").write_bytes(saved(WIDE))
    parts = [
        path,
        TALL,
        picture_part(path),
        {"type": "image", "image": TALL},
        picture_part(data_url(saved(WIDE))),
    ]
    served.script("ok")
    assert served.model.chat(asking(*parts)["messages"])[0].text == "ok"
    assert_read(served, "user:[###][##][###][##][###]</s>", WIDE, TALL, WIDE, TALL, WIDE)
    for part, why in [
        (picture_part(str(path)), "pathlib.Path"),
        (picture_part(f"http://{hosts[1].name}/a.png"), "fetches nothing"),
        (tmp_path / "absent.png", "absent.png: it cannot be read"),
        (noise(1000, 1000), "the context is 8,192"),
        ({"type": "image"}, "image_url"),
    ]:
        with pytest.raises(RequestError, match=why):
            served.model.chat(asking(part)["messages"])


def test_the_manuals_example(served, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    WIDE.save("photo.jpg")
    served.script("ok")
    model, content = served.model, [Path("photo.jpg"), {"type": "text", "text": "What is this?"}]
    print(model.chat([{"role": "user", "content": content}], max_tokens=32)[0].text)
    assert capsys.readouterr().out == "ok\n" and shown(served.prompt()) == "user:[###]What is this?</s>"


def test_generate_takes_image_files(served, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli.common, "load_for_sampling", lambda _: (served.model, {}))
    (path := tmp_path / "tall.png").write_bytes(saved(TALL))
    served.script("ok")
    assert cli.main(["generate", "model", "--prompt", "Hi", "--image", str(path), "--image", str(path)]) == 0
    assert capsys.readouterr().out == "ok\n"
    assert_read(served, "user:[##][##]Hi</s>", TALL, TALL)
    assert cli.main(["generate", "model", "--prompt", "Hi", "--image", "absent.png"]) == 2


@pytest.mark.parametrize(
    "content",
    [
        EITHER,
        PARTS,
        "{{ '' + m.content }}",
        "{{ m.content }}",
        "{% if m.role == 'user' %}" + EITHER + "{% else %}{{ m.content | string }}{% endif %}",
        "{{ raise_exception('no') if m.role == 'system' and m.content is not string }}" + EITHER,
    ],
)
def test_every_template_gets_every_picture_and_every_text(content, tmp_path):
    prompter = Prompter(write_vocabulary(tmp_path, template(content), SPECIAL), 323, [2], TOWER)
    text = {"type": "text", "text": "a"}
    roles = [
        ("system", [text, WIDE]),
        ("user", [TALL, text]),
        ("assistant", "b"),
        ("tool", [text, TALL, text]),
    ]
    given = CallersPictures([{"role": role, "content": parts} for role, parts in roles] + HI)
    rendered, _ = prompter.render(conversation := as_chat(given.messages, {}))
    tokens, pictures = given.prompt(prompter.pictures, rendered, conversation.pictures, 1000)
    prompt = shown(prompter._tokenizer.decode(tokens))
    assert prompt.startswith("system:a[###]</s>user:[##]a</s>assistant:b</s>") and "a[##]a" in prompt
    assert prompt.endswith("user:Hi</s>") and [each.pixels.shape[1] for each in pictures] == [24, 8, 8]


def test_gemmas_template_writes_another_token_than_the_towers(tmp_path):
    special = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
    write_vocabulary(tmp_path, "", special)
    (tmp_path / "chat_template.jinja").unlink()
    source = template(EITHER.replace(PLACEHOLDER, special[1]).replace("p.text", "p.text | trim"))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    tokenizer = load_tokenizer(tmp_path)
    prompter = Prompter(tokenizer, 323, [2], dataclasses.replace(TOWER, kind="gemma3", image_size=8))
    given = CallersPictures(asking(WIDE, {"type": "text", "text": " a"})["messages"])
    rendered, _ = prompter.render(conversation := as_chat(given.messages, {}))
    tokens, _ = given.prompt(prompter.pictures, rendered, conversation.pictures, 1000)
    assert tokenizer.decode(tokens) == "user:\n\n<start_of_image><image_soft_token><end_of_image>\n\na</s>"
