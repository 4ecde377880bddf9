"""The Triton kernels with no GPU: run in Triton's interpreter, and compiled for each GPU."""

import ast
import dataclasses
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from triton import knobs

import tank_export
import tank_runtime
from sharktank_like import ops
from sharktank_like.formats import WeightFormat
from sharktank_like.tensors import DTYPES
from support.gpu_stand_in.code_objects import read_hsaco
from tank_export.kernels.gpu import amd
from tank_export.kernels.gpu.backend import GpuBackend
from tank_export.kernels.gpu.direct import DirectRecorder
from tank_export.kernels.gpu.objects import argument_sizes, code_object
from tank_export.kernels.gpu.tiles import Tiles, linear_key
from tank_export.lowering.hal import kernels_of
from tank_export.selftest import cases, hopper_cases
from tank_export.targets import TARGETS
from tank_runtime.errors import CompileError, DeviceError, OptionError
from tank_runtime.machine import drivers

#: The matrix instruction that fp8 linears must use. Targets without fp8 units widen the codes.
INSTRUCTIONS = {
    "sm_80": r"mma\.sync\S*f32\.f16\.f16",
    "sm_89": r"mma\.sync\S*e4m3\.e4m3",
    "sm_90": r"wgmma\.mma_async\S*e4m3\.e4m3",
    "sm_120": r"mma\.sync\S*e4m3\.e4m3",
    "gfx90a": r"v_mfma_f32_\w+f16",
    "gfx1100": r"v_wmma_f32_\w+_f16",
    "gfx1201": r"v_wmma_f32_\w+_fp8_fp8",
    "gfx942": r"v_mfma_f32_\w+_fp8_fp8",
    "gfx950": r"v_mfma\w*_f32_\w+(_f8f6f4|_fp8_fp8)",
}
PTX_VERSIONS = {"sm_80": "8.0", "sm_89": "8.4"}


def test_kernels_match_the_references_in_the_interpreter():
    checks = Path(__file__).with_name("gpu_kernel_checks.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", checks], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 90


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_target_gets_matrix_instructions_and_the_arguments_that_iree_passes(name):
    backend, fp8 = GpuBackend(TARGETS[name]), TARGETS[name].fp8[0]
    linears = cases.linear_ops(fp8)
    wanted = [(linears["fp8-pow2"], INSTRUCTIONS[name]), (cases.attention_ops(fp8)["32"], r"mma|v_mfma")]
    for op, instruction in [*wanted, (linears["fp6"], None), (linears["q4_k"], None)]:
        kernels = [k for k in kernels_of([op], backend) if instruction or k.source.endswith(".matvec")]
        for kernel in kernels:
            compiled = backend.compile_kernel(kernel)
            code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
            # Bindings, then i32 constants, then Triton's unused scratch pointers.
            given, sizes = [8] * len(kernel.buffers) + [4] * len(kernel.scalars), argument_sizes(compiled)
            assert sizes[: len(given)] == given and set(sizes[len(given) :]) <= {8}
            assert len(kernel.buffers) <= 16 and compiled.metadata.shared <= TARGETS[name].shared_memory
            if name.startswith("gfx"):
                declared = read_hsaco(code_object(compiled, TARGETS[name]))
                assert declared.static_shared == compiled.metadata.shared
                assert declared.metadata[".wavefront_size"] == TARGETS[name].wave_size
            elif name in PTX_VERSIONS:
                assert f".version {PTX_VERSIONS[name]}\n" in code
            if kernel.source == "linear.matmul" and dict(kernel.constants)["BM"] < 64:
                assert re.search(r"mma|v_mfma", code)
            elif kernel.source in ("linear.matmul", "attention.decode", "attention.prefill"):
                assert re.search(instruction, code), kernel.source


@pytest.mark.parametrize("name", ["gfx942", "sm_89"])
def test_recurrent_layers_and_the_widest_heads_fit_a_small_shared_memory(name):
    backend = GpuBackend(TARGETS[name])
    kernels = kernels_of(
        [*(op for name, op in cases.recurrent_ops().items() if "128" in name), cases.attention_ops()["512"]],
        backend,
    )
    sizes = [backend.compile_kernel(kernel).metadata.shared for kernel in kernels]
    assert 0 < max(sizes) <= TARGETS[name].shared_memory


@pytest.mark.parametrize("name", ["gfx1100", "gfx1201"])
def test_no_matrix_instruction_of_rdna_runs_with_lanes_switched_off(name):
    op, target = cases.linear_ops()["fp8"], TARGETS[name]
    backend = GpuBackend(target, Tiles(target, {linear_key(op, target, 16): cases.SPLIT_TILE}))
    (kernel,) = (
        k for k in kernels_of([op], backend) if k.source == "linear.matmul" and ("SPLITS", 4) in k.constants
    )
    text = amd.assembly(backend.compile_kernel(kernel))
    branches = re.findall(r"s_cbranch_execz (\S+)(?=(.*?)^\1:)", text, re.DOTALL | re.MULTILINE)
    assert "v_wmma" in text and any("global_store" in body or "buffer_store" in body for _, body in branches)
    assert not any("v_wmma" in body for _, body in branches)


def machine_code(cubin, folder):
    (folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", folder / "kernel.cubin"], text=True)


def overwritten_operands(cubin, folder):
    """The instructions that write a register which an unfinished `wgmma` reads, and how many read any."""
    listing = machine_code(cubin, folder)
    lines = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    faults, products, seen, paths = [], set(), set(), [(0, (frozenset(),))]
    while paths:
        at, groups = path = paths.pop()
        if path in seen or at not in lines:
            continue
        seen.add(path)
        text = re.sub(r"^@\S+ ", "", lines[at])
        if found := re.match(r"[HQ]GMMA\S* R\d+, (?:R(\d+))?", text):
            read = frozenset(range(int(found[1]), int(found[1]) + 4) if found[1] else ())
            products |= {at} if read else set()
            groups = (*groups[:-1], groups[-1] | read, *([frozenset()] if "gsb0" in text else []))[-8:]
        elif found := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", text):
            groups = groups[-1 - int(found[1], 16) :]
        elif (found := re.match(r"\S+ R(\d+)\b", text)) and any(int(found[1]) in each for each in groups):
            faults.append(text)
        if jump := re.match(r"BRA.* (0x\w+)", text):
            paths.append((int(jump[1], 16), groups))
        if not re.match(r"BRA 0x|EXIT", lines[at]):
            paths.append((at + 16, groups))
        if text.startswith("BRX"):
            # A warpgroup's branch of a specialized kernel is reached through a table of jumps.
            paths += [(start, (frozenset(),)) for start in lines if "USETMAXREG" in lines[start]]
    return faults, len(products)


def test_no_product_runs_on_while_its_registers_are_overwritten(tmp_path):
    """`wgmma` reads a left operand from registers as it goes. A loop must wait before it decodes more."""
    backend, linears, experts = GpuBackend(TARGETS["sm_90"]), cases.linear_ops(), cases.expert_ops()
    attention = cases.attention_ops()
    chosen = [linears["int4"], linears["fp8-weight"], experts["mixed"], attention["128"], attention["96"]]
    kernels = [k for k in kernels_of(chosen, backend) if re.search("matmul|prefill|products", k.source)]
    results = [overwritten_operands(backend.compile_kernel(each).asm["cubin"], tmp_path) for each in kernels]
    assert sum(count > 0 for _, count in results) >= 6
    assert [faults for faults, _ in results if faults] == []


def test_hopper_s_attention_does_not_wait_after_each_product(tmp_path):
    """ptxas does that, with only a remark, if it runs short of registers."""
    backend = GpuBackend(TARGETS["sm_90"])
    (kernel,) = (k for k in kernels_of([cases.attention_ops()["128"]], backend) if "prefill" in k.source)
    listing = machine_code(backend.compile_kernel(kernel).asm["cubin"], tmp_path)
    assert listing.count("HGMMA") >= 6 * listing.count("WARPGROUP.DEPBAR") > 0


def planned_attention(cache, rows, decode_rows, pages):
    op = ops.Attention(32, 8, 128, "bf16", ops.Qkv(128), ops.Softmax(0.1), ops.KvCache(cache, 1, 32))
    sizes = {"rows": rows, "pages": pages, "pool": 1}
    given = {
        n: torch.empty(t.sizes(sizes), dtype=DTYPES[t.dtype], device="meta") for n, t in op.inputs().items()
    }
    return DirectRecorder(GpuBackend(TARGETS["sm_90"]), op, given | {"layer": 0, "decode_rows": decode_rows})


@pytest.mark.parametrize(
    ("rows", "decode_rows", "keys", "launches"),
    [
        (1, 1, 2048, "decode [16, 8, 1], combine"),
        (5, 6, 2048, "store, decode [3, 8, 5], combine"),
        (5, 7, 2048, "decode [5, 8, 3], combine"),
        (40, 42, 16384, "store, decode [1, 8, 40]"),
        (40, 42, 65536, "decode [1, 8, 20]"),
        (104, 0, 2048, "store, prefill [32, 1, 1]"),
        (104, 0, 32768, "store, prefill [132, 1, 1], combine"),
        (2048, 0, 32768, "store, widen [8, 256, 1], prefill [132, 1, 1]"),
    ],
)
def test_attention_shares_the_keys_of_proposals_and_splits_those_of_short_prompts(
    rows, decode_rows, keys, launches
):
    recorder = planned_attention("fp8_fn", rows, decode_rows, keys // 32)
    assert launches == ", ".join(
        kernel.source.split(".")[-1] + (f" {list(grid)}" if "hopper" in kernel.source else "")
        for kernel, grid, _ in recorder.launches
    )


def test_kernels_compile_on_several_threads_and_are_parsed_on_one(tmp_path, monkeypatch):
    inside, crowds, threads, parse = [], [], set(), ast.parse

    def slow_parse(*arguments, **options):
        inside.append(None)
        threads.add(threading.get_ident())
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.pop()
        return parse(*arguments, **options)

    backend = GpuBackend(TARGETS["sm_90"])
    kernels = kernels_of([ops.TakeRows(width, "f32") for width in (8, 16, 24, 32)], backend)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr("tank_export.kernels.parallel.cpu_count", lambda: 4)
    monkeypatch.setattr(ast, "parse", slow_parse)
    backend.build(kernels, tmp_path)
    assert len(threads) > 1 and max(crowds) == 1


def test_a_bundle_compiles_for_a_gpu_and_is_refused_without_it(toy, tmp_path):
    name = "sm_90"
    tank_export.build(str(toy.folder), tmp_path / "bundle", target=name, quant="fp8", dtype="bf16")
    vmfb = (tmp_path / "bundle/model.vmfb").read_bytes()
    assert vmfb.count(b"\x7fELF") > 20 and b"matvec" in vmfb
    if drivers.find_gpu() != name:
        with pytest.raises(DeviceError, match=name):
            tank_runtime.load(tmp_path / "bundle")


def test_a_target_that_cannot_read_the_codes_is_refused_and_the_bundle_stays_whole(toy_bundle, tmp_path):
    bundle = shutil.copytree(toy_bundle(quant="fp8"), tmp_path / "bundle")
    with pytest.raises(OptionError, match="fnuz"):
        tank_export.compile(bundle, target="gfx942")
    assert tank_runtime.load(bundle).logits([1, 2]).shape == (2, 320)


@pytest.mark.parametrize("width", [96, 2048, 4096, 6144, 8448, 28672, 262144])
def test_hopper_s_fp8_tiles_grow_with_the_rows(width):
    op = ops.Linear(4096, (width,), WeightFormat("fp8_fn", "row", activations="dynamic"), "bf16", "bf16")
    choices = Tiles(TARGETS["sm_90"]).choices(op)
    products = {
        limit: (choice.tile.get("BM", 128), choice.tile["BN"])
        for limit, choice in choices.items()
        if choice.kernel in ("matmul", "paired")
    }
    *limits, last = products
    areas = [height * across for height, across in products.values()]
    assert last is None and limits == sorted(limits) and areas == sorted(set(areas))
    for limit in limits:
        height, across = products[limit]
        assert limit == height or limit // height * -(-width // across) <= 132


def test_a_paired_product_asks_for_its_cluster_and_finds_its_buffers_at_the_first_address():
    backend = GpuBackend(TARGETS["sm_90"])
    kernels = kernels_of([hopper_cases.linear_ops()["wide fp8"]], backend)
    (compiled,) = (backend.compile_kernel(each) for each in kernels if each.source == "hopper.paired.linear")
    assert ".reqnctapercluster 2" in compiled.asm["ptx"] and compiled.kernel == compiled.asm["cubin"]
    # The buffers take over half of what the kernel has, so they come first if all else lies beyond them.
    offsets = {int(at) for at in re.findall(r"global_smem\+(\d+)", compiled.asm["ptx"])}
    assert offsets and min(offsets) >= 193 * 1024


@pytest.mark.parametrize(
    ("name", "paired", "kilobytes"),
    [("64 in fp8", True, 65), ("128 for 7 heads", False, 129), ("256 seeing ahead in a window", False, 129)],
)
def test_prefill_pairs_the_heads_that_share_keys_and_has_its_tiles_at_the_first_address(
    name, paired, kilobytes
):
    backend = GpuBackend(TARGETS["sm_90"])
    kernels = kernels_of([hopper_cases.attention_ops()[name]], backend)
    (ptx,) = (backend.compile_kernel(k).asm["ptx"] for k in kernels if k.source == "hopper.attention.prefill")
    assert (".reqnctapercluster 2" in ptx) == (".multicast::cluster" in ptx) == paired
    assert min(int(at) for at in re.findall(r"global_smem\+(\d+)", ptx)) >= kilobytes * 1024


@pytest.mark.parametrize("name", ["sm_80", "sm_120"])
def test_other_nvidia_targets_get_the_kernel_for_a_few_rows_of_codes(name):
    backend = GpuBackend(TARGETS[name])
    kernels = kernels_of([cases.linear_ops()["q4_k"], cases.expert_ops()["mxfp4"]], backend)
    codes = [backend.compile_kernel(each).asm["ptx"] for each in kernels if each.source.startswith("hopper.")]
    assert len(codes) == 4 and all("mma.sync" in code and "wgmma" not in code for code in codes)


def test_a_tile_beyond_the_lds_is_refused():
    backend = GpuBackend(dataclasses.replace(TARGETS["gfx942"], shared_memory=8))
    (kernel,) = kernels_of([ops.AddNorm(8192, "f32", cases.NORM)], backend)
    with pytest.raises(CompileError, match=r"shared memory \(LDS\), and gfx942 has 8"):
        backend.compile_kernel(kernel)


def test_a_gpu_target_without_triton_says_what_to_install(toy, tmp_path, tank, monkeypatch):
    monkeypatch.delitem(sys.modules, "tank_export.kernels.gpu.backend")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install triton" in tank(
        "build", toy.folder, "-o", tmp_path / "b", "--target", "sm_90", status=2
    )


@pytest.mark.parametrize(
    ("cache", "rows", "decode_rows", "pages", "megabytes"),
    [
        ("fp8_fn", 2048, 0, 256, 32),
        ("fp8_fn", 2048, 64, 32768, 256),
        ("fp8_fn", 256, 0, 256, 0),
        ("fp8_fn", 1024, 1024, 32768, 0),
        ("bf16", 2048, 0, 256, 0),
    ],
)
def test_only_long_prompts_get_their_keys_widened_and_in_bounded_memory(
    cache, rows, decode_rows, pages, megabytes
):
    recorder = planned_attention(cache, rows, decode_rows, pages)
    copies = [
        given["out"] for kernel, _, given in recorder.launches if kernel.source == "hopper.widening.widen"
    ]
    assert sum(each.nbytes for each in copies) == megabytes << 20
