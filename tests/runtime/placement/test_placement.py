"""Plans for published shapes on GPUs that need not be present, and the sharing of pages among stages."""

import functools
import itertools
import random
import re

import pytest

from support.family_toys import TOYS, write_family
from tank_export import plugin
from tank_runtime.bundle.manifest import LanguageModel, Pool
from tank_runtime.bundle.paging import divide_pages
from tank_runtime.bundle.sections import ROOM_SHIFT
from tank_runtime.errors import DeviceError, OptionError
from tank_runtime.machine import hardware
from tank_runtime.placement.advice import require_fit
from tank_runtime.placement.options import DeviceOptions
from tank_runtime.placement.plan import Memory
from tank_runtime.placement.planner import Planner

GIB = 2**30


@functools.cache
def outline(preset, quant="keep"):
    made = plugin.outline(preset, {"target": "sm_90", "quant": quant})
    return made.model, made.sections(), made.parameters


def plan(preset, gpus, quant="keep", host=512, cpu=False, kv_pages=None, **options):
    model, sections, parameters = outline(preset, quant)
    devices = [Memory(f"cuda:{i}", True, size * GIB, host * GIB) for i, size in enumerate(gpus)]
    devices += [Memory("cpu", False, host * GIB, host * GIB)] * cpu
    options |= {"devices": tuple(each.name for each in devices)} if cpu else {}
    return require_fit(
        Planner(model, sections, devices, DeviceOptions(**options), kv_pages), parameters, preset
    )


def layers(placement):
    return [len(each.layers) for each in placement.stages]


def test_a_model_takes_as_many_gpus_as_it_needs_and_splits_by_their_memory():
    assert layers(plan("llama-3.1-8b", [80, 80])) == [32]
    assert layers(plan("llama-3.1-8b", [12] * 4)) == [16, 16]
    uneven = plan("llama-3.1-8b", [8, 16])
    assert layers(uneven)[0] in range(7, 11) and uneven.context >= 16384
    for split in ([3, 1], [24, 8]):
        assert layers(plan("llama-3.1-8b", [80, 80], layer_split=split)) == [24, 8]
    assert layers(plan("llama-3.1-8b", [24, 24], kv_pages=4000)) == [16, 16]


def test_beside_a_cpu_a_gpu_takes_all_that_leaves_it_a_context():
    placement = plan("llama-3.1-8b", [12], cpu=True)
    more = plan(
        "llama-3.1-8b", [12], cpu=True, layer_split=(layers(placement)[0] + 1, layers(placement)[1] - 1)
    )
    assert placement.context >= 16384 > more.context
    assert layers(plan("llama-3.1-8b", [80], cpu=True)) == [31, 1]


def test_as_few_experts_as_possible_go_to_the_host():
    assert plan("gpt-oss-120b", [80]).is_whole and layers(plan("gpt-oss-120b", [48, 48])) == [18, 18]
    (stage,) = (placement := plan("gpt-oss-120b", [24])).stages
    assert placement.context >= 16384 and stage.weight_bytes < 22 * GIB and stage.streams_experts
    assert plan("gpt-oss-120b", [24], host_experts=stage.host_experts - 1).pages < 1 + 16384 // 32
    first, second = plan("gpt-oss-120b", [24, 24]).stages
    assert first.host_experts + second.host_experts < 16 and min(first.host_experts, second.host_experts) > 3
    with pytest.raises(DeviceError, match=r"for experts in host memory, which can spare 30\.9 GB"):
        plan("gpt-oss-120b", [24], host=32)
    with pytest.raises(DeviceError, match="would fit with --host-experts auto"):
        plan("gpt-oss-120b", [24], host_experts=0)
    with pytest.raises(OptionError, match="has 36 layers with experts"):
        plan("gpt-oss-120b", [24], host_experts=37)


@pytest.mark.parametrize(("size", "scheme"), [(14, "fp8"), (10, "int4"), (6, None)])
def test_the_advice_of_a_refusal_would_make_it_fit(size, scheme):
    with pytest.raises(DeviceError, match=r"needs 16\.1 GB, and the device has") as caught:
        plan("llama-3.1-8b", [size])
    said = str(caught.value)
    assert re.findall(r"--quant (\w+)", said) == [scheme] * bool(scheme)
    count = int(re.search(r"on (\d+) such GPUs", said)[1])
    assert len(plan("llama-3.1-8b", [size] * count).stages) == count
    assert "--devices cuda:0,cpu" in said and plan("llama-3.1-8b", [size], cpu=True).context >= 4096
    assert not scheme or plan("llama-3.1-8b", [size], scheme).context >= 4096


def test_inspect_plans_for_gpus_that_are_not_here(tank):
    plan = ["inspect", "llama-3.1-8b", "--devices", "cuda:7,cuda:8"]
    assert "To plan for it anyway, give --gpu-memory" in tank(*plan, status=2)
    report = tank(*plan, "--gpu-memory", "12GiB", "--json")
    assert [each["layers"] for each in report["stages"]] == ["0-15", "16-31"] and report["fits"]
    for each in report["stages"]:
        assert each["cache_bytes"] == (report["kv_cache_tokens"] + 32) * 16 * 2 * 8 * 128 * 2
    text = tank(*plan, "--gpu-memory", "6GiB")
    assert "It would fit" in text and re.search(r"blk\.N\.attn_q\.weight +32 .* 1\.1 GB", text)
    assert (
        len(text.splitlines()) < 30 < 290 < len(tank("inspect", "llama-3.1-8b", "--all-tensors").splitlines())
    )


def test_a_source_that_cannot_fit_is_not_built(toy, tank, tmp_path, monkeypatch):
    monkeypatch.setenv("TANK_CACHE", str(tmp_path))
    monkeypatch.setattr(hardware, "host_free_bytes", lambda: 500_000)
    said = tank("generate", toy.folder, "--target", "cpu", "--prompt", "a", status=2)
    assert "needs 81" in said and "has 500.0 kB free" in said and not (tmp_path / "bundles").exists()


@pytest.mark.parametrize("text", ["24GiB", "24 gib", "25769803776", "25.769803776GB", 24 * GIB])
def test_sizes(text):
    assert DeviceOptions.parse(gpu_memory=text).gpu_memory == 24 * GIB


def test_any_text_for_an_option_is_taken_or_refused():
    rng, pieces = (
        random.Random(0),
        ["cuda", "cpu", ":", ",", "1", "0", "-", ".", "GiB", " ", "²", "9" * 400, "auto"],
    )
    taken = 0
    for name in ["devices", "layer_split", "host_experts", "gpu_memory"] * 500:
        try:
            options = DeviceOptions.parse(**{name: "".join(rng.choices(pieces, k=rng.randint(0, 4)))})
        except OptionError:
            continue
        taken += DeviceOptions.parse(**options.keywords()) == options or pytest.fail(repr(options))
    assert taken > 50


def windowed_model(kinds):
    """Each layer is windowed or not, as Gemma's are. A part of a page holds one layer."""
    own = [tuple(i for i, kind in enumerate(kinds) if kind == windowed) for windowed in (True, False)]
    pools = (Pool("kv", "paged_kv", "f16", 4, n, 1, 8, window=9 * (n is own[0]), parts=len(n)) for n in own)
    return LanguageModel("llama", 9, 1, 64, (), (1,), tuple(pools), {})


def test_no_two_layers_of_a_stage_share_a_place_in_its_pages():
    rng = random.Random(0)
    for _ in range(50):
        whole = windowed_model(
            kinds := [True, False, *(rng.random() < 0.7 for _ in range(rng.randint(1, 20)))]
        )
        bounds = [0, *sorted(rng.sample(range(1, len(kinds)), 2)), len(kinds)]
        model, shares = divide_pages(
            whole, ranges := list(itertools.starmap(range, itertools.pairwise(bounds)))
        )
        assert model.page_bytes == sum(share.page_bytes for share in shares)
        for own, share in zip(ranges, shares, strict=True):
            places = {
                layer: divmod(operand, 1 << ROOM_SHIFT) for (_, layer), operand in share.operands.items()
            }
            assert sorted(places) == list(own) and len(set(places.values())) == len(own)
            for layer, (room, index) in places.items():
                assert bool(model.part_windows[index // room]) == kinds[layer]
                assert room * len(model.part_windows) * 2 * 4 * 8 * 2 == share.page_bytes


def test_gemmas_pages_in_two_stages_are_hardly_larger():
    whole = windowed_model([i % 6 < 5 for i in range(34)])
    assert divide_pages(whole, [range(17), range(17, 34)])[0].page_bytes <= 1.06 * whole.page_bytes


@pytest.mark.parametrize("family", TOYS)
def test_every_family_divides_by_layer(family, tmp_path):
    """Only the toys of Gemma 4 have no cut, as their later layers read the caches of the first two."""
    write_family(tmp_path, family)
    sections = (made := plugin.outline(str(tmp_path), {"target": "cpu"})).sections()
    assert sections.cuts == (() if family.startswith("gemma4") else tuple(range(1, made.model.layers)))
    (share,) = divide_pages(made.model, [range(sections.layers)])[1]
    assert sorted(share.operands) == sorted((each.tensor, each.layer) for each in sections.states)
