"""Downloads, from a mirror that serves files by name and lists them only if a test says so."""

import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub
import pytest

import tank_export
from sharktank_like.sources.locate import find_source, locate, locate_offline
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Code
from support.embedding_toys import write_modules
from support.family_toys import SCALINGS
from support.gguf_toys import write_foreign
from support.toys import edit_config, write_toy
from tank_export.building import build_cache
from tank_runtime import load_tokenizer
from tank_runtime.errors import SourceError

ID = "some/model"


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        folder, commit = {"main": (hub.folder, hub.commit), **hub.revisions}.get(revision, (None, None))
        hub.asked += [name] if ID in self.path else []  # The client also asks about itself.
        status, code = hub.refusals.get(name) or hub.refusals.get("*") or (200, "")
        if hub.lists and "/tree/main" in self.path:
            files = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in names(hub.folder)]
            data = json.dumps(files).encode()
        else:
            if status == 200 and not (name and folder and (folder / name).is_file()):
                status = 404
            data = (folder / name).read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Error-Code": code, "Content-Length": len(data)}
        if status == 200:
            headers |= {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    write_toy(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.folder = shutil.copytree(sharded, tmp_path / "repository")
    server.asked, server.refusals, server.commit = [], {}, "a" * 40
    server.revisions, server.lists = {}, False
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    url = huggingface_hub.constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"HUGGINGFACE_CO_URL_TEMPLATE": url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_files_are_fetched_by_name_and_no_others(hub, tank):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    wanted = names(write_modules(hub.folder))
    for name in ("pytorch_model.bin", "model-old.safetensors"):
        (hub.folder / name).write_text("unused")
    assert tank("inspect", ID, "--json")["config"]["layers"] == 2
    assert hub.asked[0] == "config.json" and all(hub.asked)
    assert names(locate(ID)) == wanted and sum(name.endswith(".safetensors") for name in wanted) > 1
    assert load_tokenizer(locate(ID)).templates["tool_use"] == "tools"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "no_such_type"}, "no_such_type"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
    ],
)
def test_a_model_is_refused_before_its_weights_arrive(hub, changes, named):
    config = hub.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(SourceError, match=named):
        locate(ID)
    assert not any("safetensors" in name or "tokenizer" in name for name in hub.asked)


def test_a_complete_copy_needs_no_hub_and_a_partial_one_does(hub):
    folder = locate(ID)
    for status in (404, 503):
        hub.refusals["*"] = status, ""
        assert locate(ID) == folder
    stop(hub)
    assert locate(ID) == folder
    max(folder.glob("*.safetensors")).unlink()
    with pytest.raises(SourceError, match="hub is unreachable"):
        locate(ID)


def test_a_copy_is_completed_and_brought_up_to_date(hub):
    first = locate(ID)
    (first / "tokenizer.json").unlink()
    assert (locate(ID) / "tokenizer.json").exists()
    hub.commit = "b" * 40
    assert locate(ID) != first and names(locate(ID)) == names(first)


@pytest.mark.parametrize(
    ("name", "status", "code", "said"),
    [
        ("*", 403, "GatedRepo", "is gated"),
        ("*", 404, "RepoNotFound", "Check the name"),
        ("*", 404, "", "Check the name"),
        ("*", 403, "", "was refused"),
        ("chat_template.jinja", 500, "", "answered 500 for chat_template.jinja"),
        ("model.safetensors.index.json", 404, "EntryNotFound", "neither model.safetensors"),
    ],
)
def test_a_refusal_says_which(hub, name, status, code, said):
    hub.refusals[name] = status, code
    with pytest.raises(SourceError, match=f"{ID} .*{said}"):
        locate(ID)


def test_a_missing_shard_and_one_outside_the_folder(hub):
    shard = max(hub.folder.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(SourceError, match=f"lacks {shard.name}"):
        locate(ID)
    hub.commit = "b" * 40
    (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../x.safetensors"}}')
    with pytest.raises(SourceError, match="outside its folder"):
        locate(ID)


@pytest.mark.parametrize("revision", ["v1", "c" * 40])
def test_a_revision(hub, tank, tmp_path, monkeypatch, revision):
    write_toy(tmp_path / "old", num_hidden_layers=1)
    hub.revisions[revision] = tmp_path / "old", "c" * 40
    tank("convert", ID, "-o", tmp_path / "old.irpa", "--revision", revision)
    assert open_source(tmp_path / "old.irpa").config.layers == 1
    assert open_source(tank_export.convert(ID, tmp_path / "new.irpa")).config.layers == 2
    assert locate_offline(ID, revision) == locate(ID, revision) != locate_offline(ID)
    built = []
    monkeypatch.setenv("TANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        build_cache, "build_quickly", lambda found, _, **options: built.append((found.path.name, options))
    )
    assert build_cache.cached_bundle(ID, revision=revision) != build_cache.cached_bundle(ID)
    assert built == [("c" * 40, {}), ("a" * 40, {})]
    for source, name, said in (
        (ID, "v2", "at the revision v2"),
        (ID, "../x", "a branch"),
        (tmp_path, "v1", "only to"),
    ):
        assert said in tank("build", source, "-o", tmp_path / "bundle", "--revision", name, status=2)


def test_one_gguf_file_by_its_tag(hub, toy, tank):
    hub.lists = True
    (hub.folder / "big").mkdir()
    write_foreign(hub.folder / "big/toy-Q8_0.gguf", toy.model, split_max_tensors=8)
    for name in ("toy.F16", "toy-BF16", "mmproj-F16", "a-Q4_0", "b-Q4_0"):
        (hub.folder / f"{name}.gguf").write_text(name)
    assert tank("inspect", f"{ID}:q8_0", "--json")["config"]["layers"] == 2
    assert names(locate_offline(ID)) == {f"big/toy-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)}
    assert (
        locate(f"{ID}:F16").read_text() == "toy.F16" and locate(f"{ID}:b-Q4_0.gguf").read_text() == "b-Q4_0"
    )
    for tag, said in (
        ("Q4_0", "several .* a-Q4_0.gguf, b-"),
        ("Q2_K", "It has a-Q4_0"),
        ("../x.gguf", "not the name"),
    ):
        with pytest.raises(SourceError, match=said):
            locate(f"{ID}:{tag}")

    first = locate(f"{ID}:Q8_0")
    hub.refusals["*"] = 503, ""
    assert locate(f"{ID}:Q8_0") == locate_offline(f"{ID}:Q8_0") == first
    hub.refusals.clear()
    for folder in (first.parent, hub.folder / "big"):
        max(folder.iterdir()).unlink()
    assert locate_offline(f"{ID}:Q8_0") is None
    with pytest.raises(SourceError, match="lacks big/toy-Q8_0-00003"):
        locate(f"{ID}:Q8_0")


def test_a_gguf_file_brings_its_tower(hub):
    hub.lists = True
    (hub.folder / "Q4_0").mkdir()
    for name in ("Q4_0/toy-Q4_0", "toy-Q8_0", "mmproj-F32", "mmproj-F16"):
        (hub.folder / f"{name}.gguf").write_text(name)
    find_source(f"{ID}:Q8_0", code=Code(text_only=True))
    assert names(locate_offline(ID)) == {"toy-Q8_0.gguf"}
    for tag in ("Q4_0", "Q8_0"):
        assert find_source(f"{ID}:{tag}").mmproj.read_text() == "mmproj-F16"
    assert "mmproj-F32.gguf" not in names(locate_offline(ID))


def test_a_gguf_file_from_a_mirror_that_cannot_list(hub):
    (hub.folder / "model.Q4_K_M.gguf").write_text("weights")
    assert locate(f"{ID}-GGUF:Q4_K_M").read_text() == "weights"
    with pytest.raises(SourceError, match="cannot be listed"):
        locate(f"{ID}:Q8_0")
    hub.refusals["*"] = 403, "GatedRepo"
    with pytest.raises(SourceError, match="is gated"):
        locate(f"{ID}:Q8_0")


def test_a_plan_and_a_refusal_come_before_the_download(hub, sharded, tank, tmp_path, monkeypatch):
    """The mirror knows no ranges, and the toy is small, so only the hub's cache can show what was fetched."""
    rope = {"rope_theta": 1e4} | SCALINGS["llama3"]
    write_foreign(hub.folder / "model-Q8_0.gguf", write_toy(tmp_path / "toy", rope_parameters=rope))
    monkeypatch.setattr("sharktank_like.sources.preview._FIRST_BYTES", 256)
    monkeypatch.setenv("TANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tank_runtime.machine.hardware.host_free_bytes", lambda: 500_000)
    for name, local in ((ID, sharded), (f"{ID}:Q8_0", hub.folder / "model-Q8_0.gguf")):
        seen, real = (tank("inspect", each, "--devices", "cpu,cpu", "--json") for each in (name, local))
        assert seen == real and not seen["fits"]
        assert "has 500.0 kB free" in tank("generate", name, "--prompt", "a", "--target", "cpu", status=2)
    fetched = names(tmp_path / "models--some--model")
    assert not [name for name in fetched if name.endswith((".safetensors", ".gguf"))]
    assert any(name.endswith("config.json") for name in fetched)


def test_code_is_fetched_only_if_it_is_trusted(hub, tmp_path):
    (hub.folder / "mine.py").write_text("from .helper import nothing\n")
    (hub.folder / "helper.py").write_text("raise ValueError('it ran')\n")
    edit_config(hub.folder, model_type="mine", auto_map={"AutoModelForCausalLM": "mine.Model"})
    with pytest.raises(SourceError, match="--trust-remote-code"):
        tank_export.convert(ID, tmp_path / "out.irpa")
    assert not [name for name in hub.asked if name.endswith((".py", ".safetensors"))]
    with pytest.raises(SourceError, match="transformers cannot build this mine model"):
        tank_export.convert(ID, tmp_path / "out.irpa", trust_remote_code=True)
    assert {name for name in hub.asked if name.endswith((".py", ".safetensors"))} == {"mine.py", "helper.py"}
