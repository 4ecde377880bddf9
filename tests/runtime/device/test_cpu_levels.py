"""Which level a CPU is found to have on each system, and which of a bundle's programs it runs."""

import dataclasses
import platform

import pytest
from archspec.cpu import detect

from tank_export.compiler import describe_build
from tank_export.targets import find_target
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.device.program import check_hardware
from tank_runtime.errors import DeviceError, OptionError
from tank_runtime.machine import hardware
from tank_runtime.machine.cpu import Cpu
from tank_runtime.machine.cpu_levels import LEVELS, best_level

INTEL_MAC = {
    "machdep.cpu.brand_string": "Intel(R) Core(TM) i7-8700B CPU @ 3.20GHz",
    "machdep.cpu.vendor": "GenuineIntel",
    "machdep.cpu.features": "FPU SSE SSE2 SSE3 SSSE3 FMA SSE4.1 SSE4.2 MOVBE POPCNT XSAVE AVX1.0 F16C",
    "machdep.cpu.leaf7_features": "BMI1 AVX2 BMI2",
}


@pytest.fixture
def system(monkeypatch):
    """Makes this machine answer as another system does."""

    def become(name, machine, sysctl=None):
        monkeypatch.setattr(platform, "system", lambda: name)
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(detect, "_darwin_sysctl_data", lambda: sysctl)
        # Python's cached answers would be those of this machine.
        monkeypatch.setattr(detect, "_machine", detect._machine.__wrapped__)
        monkeypatch.setattr(detect, "host", detect.host.__wrapped__)
        monkeypatch.setattr(hardware, "cpu_features", hardware.cpu_features.__wrapped__)

    return become


@pytest.mark.parametrize(
    ("chip", "level"),
    [("M1 Pro", "arm64"), ("M2", "arm64-i8mm"), ("M4 Max", "arm64-i8mm"), ("M9", "arm64-i8mm")],
)
def test_a_mac_has_the_level_of_its_chip(system, chip, level):
    system("Darwin", "arm64", {"machdep.cpu.brand_string": f"Apple {chip}"})
    assert best_level().name == find_target("cpu").cpu_level.name == level


def test_a_mac_from_intel_has_avx2(system):
    system("Darwin", "x86_64", INTEL_MAC)
    assert best_level().name == "avx2"


def test_windows_finds_by_cpuid_what_linux_lists(system):
    on_linux = best_level()
    if on_linux.architecture != "x86_64":
        pytest.skip("This CPU has no cpuid.")
    system("Windows", "AMD64")
    assert best_level() == on_linux


@pytest.mark.parametrize(
    ("level", "chosen"), [("avx512-vnni", "avx512"), ("avx2-vnni", "avx2"), ("arm64-i8mm", "arm64")]
)
def test_a_cpu_runs_the_best_program_that_it_can(monkeypatch, level, chosen):
    first, *others = (describe_build(find_target(name), True) for name in ("avx2", "arm64", "avx512"))
    manifest = dataclasses.replace(
        Manifest("avx2", (), {}, {}, {}), compiled=first, also_compiled=tuple(others)
    )
    monkeypatch.setattr(hardware, "cpu_architecture", lambda: LEVELS[level].architecture)
    monkeypatch.setattr(hardware, "cpu_features", lambda: frozenset(LEVELS[level].features))
    compiled = manifest.on(Cpu()).compiled
    assert compiled.target == chosen
    check_hardware(compiled, "bundle")
    for other in manifest.on(Cpu()).also_compiled:
        if (level, other.target) != ("avx512-vnni", "avx2"):
            with pytest.raises(DeviceError, match="tank compile bundle"):
                check_hardware(other, "bundle")


def test_the_environment_can_say_what_cpu_means(monkeypatch):
    monkeypatch.setenv("TANK_CPU", "avx2")
    assert describe_build(find_target("cpu"), True).cpu_features == LEVELS["avx2"].features
    assert find_target("avx512").cpu_level.name == "avx512"
    monkeypatch.setenv("TANK_CPU", "avx3")
    with pytest.raises(OptionError, match="TANK_CPU is 'avx3'"):
        describe_build(find_target("cpu"), True)
