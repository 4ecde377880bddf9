"""Runs the examples in the README and the manual, with the toy in place of each real model."""

import contextlib
import io
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import tank_export
import tank_runtime
from benchmarks.common.toy import TOY_PRESET
from sharktank_like.sources import locate
from support import ROOT, stock
from support.adapters import write_adapter
from support.gguf_toys import write_foreign
from support.graphs import mlir
from support.parameter_files import tensors_of, write_sharktank
from support.servers import serving
from support.toys import write_toy
from tank_export import compiler
from tank_export.portable import program as exporting
from tank_runtime import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: These are only parsed: they need a GPU, a cluster or many minutes. test_replicas.py runs replicas.
PARSED = re.compile(r"-m benchmarks|--replicas|--stages|generate .*cuda:|--kernels|--image")
#: .ci/run does these.
INSTALLING = ("pip", "pytest")
#: A piece of tank's source, and a model that test_modules.py runs in the same way.
QUOTED = {
    "class GatedAttention": "examples/gated_llama/gated_llama.py",
    "def read_config": "sharktank_like/families/qwen3.py",
    'Path("photo.jpg")': "tests/runtime/server/test_picture_requests.py",
    "ms-marco": "tests/runtime/test_reranking.py",
    "all-MiniLM": "tests/export/modules/test_modules.py",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return super().forward(x).relu()


def examples(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text())


def once_for_each_program(function, key, output):
    """Most examples build the same program with other weights."""
    known = {}

    def remembered(*arguments):
        if (name := key(*arguments)) not in known:
            known[name] = function(*arguments), arguments[output].read_bytes()
        arguments[output].write_bytes(known[name][1])
        return known[name][0]

    return remembered


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """A folder with each file that the examples name."""

    def traced(program, _):
        model, batch_sizes = program.model, list(program.entry_points)
        types = [(name, tensor.type) for name, tensor in sorted(model.checkpoint.tensors.items())]
        return str((types, model.numerics, model.checkpoint.formats, model.config.rope, batch_sizes))

    folder = tmp_path_factory.mktemp("stage")
    source = folder / "SOURCE"
    model = write_toy(source, max_position_embeddings=1024)
    (folder / "preset.toml").write_text(TOY_PRESET)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TANK_CACHE", str(folder / "cache"))
        patch.setattr("sharktank_like.sources.hub.download", lambda *_: source)
        patch.setattr("sharktank_like.sources.hub.complete_snapshot", lambda *_: source)
        patch.setattr("sharktank_like.sources.hub.snapshot", lambda *_: None)
        small = dict.fromkeys(locate.presets(), folder / "preset.toml")
        patch.setattr(locate, "presets", lambda: small)
        patch.setattr(exporting, "export_program", once_for_each_program(exporting.export_program, traced, 1))
        compiling = once_for_each_program(compiler.compile_program, lambda text, *_: text.read_text(), 1)
        patch.setattr(compiler, "compile_program", compiling)

        for name in ("bundle", "good", "bad"):
            tank_export.build(source, folder / name, quant="fp8", target="cpu")
        for name in ("good.irpa", "bad.irpa", "model.gguf", "model-Q4_K_M.gguf"):
            tank_export.convert(source, folder / name, target="cpu")
        for name in ("sql", "poems"):
            write_adapter(model, folder / "adapters" / name, r=2, target_modules=["v_proj"])
        write_sharktank(folder / "llama.irpa", tensors_of(source))
        write_foreign(folder / "model.gguf", model, split_max_tensors=8)
        (folder / "dump.txt").write_text(mlir() + "\n" + mlir(3))
        for name in ("README.md", "notes.txt"):
            shutil.copy(ROOT / "README.md", folder / name)
        yield folder


def run_shell(code, servers):
    """Returns the address of the last server that it started."""
    address = None
    for line in re.split(r"\n| && ", code.strip()):
        program, *words = shlex.split(line, comments=True)
        if program == "python":
            script = (
                ROOT / (words[1].replace(".", "/") + ".py" if words[0] == "-m" else words[0])
            ).read_text()
            assert all(f'"{word}"' in script for word in words if word.startswith("--"))
            if words[0] == "examples/host.py":
                subprocess.run([sys.executable, ROOT / words[0], *words[1:]], check=True)
        elif program.startswith("iree-"):
            # The toy's pages are smaller than those of the model in the manual.
            words = [word.replace("x368640x", "x4096x") for word in words]
            subprocess.run([Path(sys.executable).with_name(program), *words], check=True)
        elif program not in INSTALLING:
            assert program == "tank" and cli.make_parser().parse_args(words)
            if PARSED.search(code):
                continue
            if words[0] == "serve":
                address = servers.enter_context(serving(*words[1:], key=None)).url
            else:
                assert cli.main(words) == 0, line
    return address


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, stage, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stage, tmp_path / "work"))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    monkeypatch.setenv("no_proxy", "*")
    names = {"module": Net(), "x": torch.ones(2, 3, 8), "tank_runtime": tank_runtime}
    address = ""
    with contextlib.ExitStack() as servers:
        for language, code in examples(page):
            if "shortfin" in code:  # It needs another IREE.
                continue
            if quoted := next((path for mark, path in QUOTED.items() if mark in code), None):
                assert max(code.splitlines(), key=len).split(" = ")[-1].strip() in (ROOT / quoted).read_text()
            elif language == "python":
                exec(code.replace("http://127.0.0.1:8000", address), names)
            else:
                address = run_shell(code, servers) or address


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]


def test_each_command_and_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    for line in (ROOT / "tests/samples/interface.txt").read_text().splitlines():
        if line.startswith("tank ") and (name := line.split()[2]).startswith("--"):
            assert name in manual or name == "--output", line


def test_the_manual_gives_the_flags_that_stock_iree_is_tested_with():
    assert all(
        f"`{' '.join(flags)}`" in (ROOT / "docs/export.md").read_text() for flags in stock.FLAGS.values()
    )


def test_the_serving_only_install_asks_for_the_same_versions():
    full, serving_only = (
        tomllib.loads((ROOT / f).read_text())["project"] for f in ("pyproject.toml", "runtime/pyproject.toml")
    )
    assert set(serving_only["dependencies"]) < set(full["dependencies"])
    assert serving_only["version"] == full["version"]
