"""The exported program, and its entry points as plain iree.runtime calls them."""

import re
import shutil

import numpy as np
import pytest
import torch
from iree.compiler import ir

import tank_export
import tank_runtime
from sharktank_like import ops
from support import ROOT
from support.stock import Host
from tank_export.building.api import build_quickly
from tank_export.compiler import compile_program, parse
from tank_export.kernels.cpu.backend import CpuBackend
from tank_export.lowering.graph import read_entry_points
from tank_export.targets import TARGETS
from tank_export.trace import linking, turbine
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.errors import CompileError, DeviceError

GRAPH = ROOT.parent / "shared/graphs/llama-3.1-8b-fp8-prefill.mlir.txt"
TOKENS = np.random.default_rng(0).integers(320, size=(3, 48))


@pytest.fixture(scope="module")
def portable(toy_bundle, tmp_path_factory):
    bundle = shutil.copytree(toy_bundle(), tmp_path_factory.mktemp("portable") / "bundle")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TANK_CPU", "portable")
        tank_export.compile(bundle)
    assert not read_manifest(bundle).compiled.tuned
    return bundle


@pytest.fixture(params=["tuned", "portable"])
def bundle(request, toy_bundle):
    return toy_bundle() if request.param == "tuned" else request.getfixturevalue("portable")


@pytest.fixture(scope="module")
def wanted(toy):
    with torch.no_grad():
        return toy.model(torch.from_numpy(TOKENS)).logits.numpy()


def test_plain_iree_prefills_and_decodes_in_place(bundle, wanted):
    host, lengths, table = Host(bundle, 12), np.array([15, 16, 33]), [[7, 2, 0], [11, 1, 0], [3, 9, 5]]
    logits = host("prefill_bs3", TOKENS, lengths, table)
    assert logits.shape == (3, 48, 320) and np.isfinite(logits).all()
    for row, length in enumerate(lengths):
        np.testing.assert_allclose(logits[row, :length], wanted[row, :length], atol=2e-4)
    for positions in (lengths, lengths + 1):
        logits = host("decode_bs3", TOKENS[range(3), positions, None], positions + 1, positions, table)
        np.testing.assert_allclose(logits[:, 0], wanted[range(3), positions], atol=2e-4)


def test_a_result_depends_on_neither_page_order_nor_neighbours(bundle):
    host, others = Host(bundle, 12), TOKENS.copy()
    others[[0, 2]] = TOKENS[[2, 0]]
    first = host("prefill_bs3", TOKENS, [40, 37, 0], [[1, 2, 3], [4, 5, 6], [0, 0, 0]])
    second = host("prefill_bs3", others, [9, 37, 48], [[4, 0, 0], [11, 3, 7], [1, 5, 2]])
    np.testing.assert_array_equal(first[1, :37], second[1, :37])
    assert np.isfinite(first).all()


def test_the_pool_is_not_copied(bundle):
    host = Host(bundle, 4096)
    assert host.memory_touched(lambda: host("decode_bs1", [[5]], [1], [0], [[4095]])) < 0.1
    assert (
        host.memory_touched(lambda: host("prefill_bs3", TOKENS, [48] * 3, np.arange(9).reshape(3, 3) + 1))
        < 0.1
    )
    host("decode_bs1", [[5]], [1], [0], [[4095]])
    held = host.caches[0].to_host()
    assert np.isfinite(held[4095]).sum() == 2048 // 16 and np.isnan(held[1:4095]).all()


def test_pages_beyond_32_bit_offsets(toy_bundle, wanted):
    model, pages = tank_runtime.load(toy_bundle()), 2**31 // 2048 + 4
    try:
        cache = model.new_cache(pages)  # Only the pages that are used are ever touched.
    except DeviceError:
        pytest.skip("This machine cannot reserve 8 GB.")
    table = [[pages - 1, pages - 2]]
    model.prefill(TOKENS[:1, :32], [20], table, cache)
    logits = model.decode(TOKENS[:1, 20:21], [21], [20], table, cache)
    np.testing.assert_allclose(logits[0, 0], wanted[0, 20], atol=2e-4)


def test_the_portable_bodies_generate_what_the_kernels_do(toy_bundle, portable):
    models, prompts = (
        [tank_runtime.load(b) for b in (toy_bundle(), portable)],
        [[1, 2, 3], TOKENS[0].tolist()],
    )
    for settings in ({}, {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 3}):
        ours, stock = (model.generate(prompts, 8, ignore_eos=True, **settings) for model in models)
        assert ours == stock


def test_parameters_in_one_allocation_are_filled_by_the_runtime_or_on_the_first_call(
    tank, toy_bundle, wanted, tmp_path, monkeypatch
):
    """The layout of the GPU targets, on the CPU."""
    bundle = shutil.copytree(toy_bundle(), tmp_path / "bundle")
    monkeypatch.setattr(CpuBackend, "copies_parameters", True)
    tank_export.compile(bundle)
    assert b"tank.parameters" in (bundle / "model.vmfb").read_bytes()
    np.testing.assert_allclose(tank_runtime.load(bundle).logits(TOKENS[0]), wanted[0], atol=2e-4)
    logits = Host(bundle, 4)("prefill_bs1", TOKENS[:1], [48], [[1, 2, 3]])
    np.testing.assert_allclose(logits, wanted[:1], atol=2e-4)
    assert "Passed" in tank("verify", bundle)


def test_the_8b_preset_has_the_signature_and_parameters_of_the_public_graph(tmp_path):
    tank_export.export("llama-3.1-8b-fp8", tmp_path / "b")
    program = (tmp_path / "b/model.mlir").read_text()

    def facts(text):
        parameters = set(re.findall(r'parameter\.named<"model"::"(.+?)"> : (\S+)', text))
        return parameters, re.search(r"func\.func @prefill_bs1(.+?) attributes", text)[1]

    parameters, signature = facts(program)
    assert len(parameters) == 547 + 32 * 7 and "!torch.tensor<[?,2097152],f16>" in signature
    assert "hal." not in program
    if GRAPH.exists():
        theirs, their_signature = facts(GRAPH.read_text())
        assert signature == their_signature and theirs < parameters
        assert all(name.endswith(".weight:d") for name, _ in parameters - theirs)


def test_an_op_from_a_later_release_is_named(toy_bundle, tmp_path):
    text = (toy_bundle() / "model.mlir").read_text().replace("tank.version = 1", "tank.version = 99")
    (tmp_path / "model.mlir").write_text(text)
    with pytest.raises(CompileError, match="version 99"):
        compile_program(tmp_path / "model.mlir", tmp_path / "model.vmfb", TARGETS["sm_90"])


def test_a_quick_build_has_the_same_program_and_exports_it_when_asked(toy, toy_bundle, tmp_path, tank):
    options = {"target": "cpu", "dtype": "f32", "page_size": 16, "batch_sizes": (1, 3)}
    quick = build_quickly(toy.folder, tmp_path / "quick", **options)
    assert not (quick / "model.mlir").exists()
    assert tank("verify", quick, "--json")["passed"]
    assert (quick / "model.mlir").read_bytes() == (toy_bundle() / "model.mlir").read_bytes()
    both = [tank_runtime.load(each).logits([5, 6, 7]) for each in (quick, toy_bundle())]
    np.testing.assert_array_equal(*both)


def test_the_entry_points_share_one_traced_pass(toy_bundle):
    entries = {entry.name: entry for entry in read_entry_points(parse(toy_bundle() / "model.mlir").operation)}
    step = [call.op for call in entries["step"].calls]
    assert [call.op for call in entries["decode_bs3"].calls] == [ops.DecodeRows(3), *step]


def test_turbine_gets_isinstance_back():
    with ir.Context():
        assert ir.IntegerType.isinstance(ir.IntegerType.get_signless(8))
        assert not ir.F32Type.isinstance(ir.F16Type.get())
    assert all(hasattr(getattr(ir, name), "isinstance") for name in turbine.LOST_ISINSTANCE)


def test_a_length_in_whole_pages_exports_without_assertions():
    class Paged(torch.nn.Module):
        def forward(self, x):
            return x.view(-1, 16).sum(1)

    program = turbine.trace(Paged(), (torch.ones(64),), ({0: torch.export.Dim.DYNAMIC},), is_free_torch=False)
    assert "assert" not in linking.link({"main": program}).get_asm()
    assert program.module()(torch.ones(96)).tolist() == [16] * 6
