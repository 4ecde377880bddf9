"""`tank doctor` and `tank --version`."""

from importlib import metadata

import pytest

from tank_runtime import versions
from tank_runtime.errors import DeviceError
from tank_runtime.machine import cuda, hip
from tank_runtime.machine.cpu_levels import default_level
from tank_runtime.verify.kernels import KEY, Suite
from tank_runtime.verify.reference import read_recording, write_recording


@pytest.fixture
def amd(monkeypatch):
    monkeypatch.setattr(hip, "gpu", lambda _: hip.Gpu(0, "gfx942", "MI300X", minor=False))
    monkeypatch.setattr(hip.Hip, "description", lambda _: "MI300X, HIP 6.4")
    monkeypatch.setattr(hip.Hip, "free_bytes", lambda _: 206141652992)
    monkeypatch.setattr(cuda.Cuda, "present_target", lambda _: None)


def test_a_healthy_install(tank, capsys):
    report = tank("doctor", "--json")
    assert report["drivers"]["local-task"] == "works" and report["install"] == "full"
    assert report["versions"]["iree-base-runtime"] == metadata.version("iree-base-runtime")
    assert report["devices"][0]["target"] == "cpu" and not report["problems"]
    assert "No problems found" in tank("doctor")
    with pytest.raises(SystemExit):
        tank("--version")
    assert capsys.readouterr().out == f"tank {metadata.version('sharktank-like')}\n"


def test_a_gpu_whose_driver_does_not_open(tank, amd, monkeypatch):
    def open_device(driver, *_):
        if driver.name == "hip":
            raise DeviceError("no library")

    monkeypatch.setattr("tank_runtime.device.hal.open_device", open_device)
    report = tank("doctor", "--json", status=1)
    assert (report["auto_target"], report["devices"][1]["free_bytes"]) == ("gfx942", 206141652992)
    (problem,) = report["problems"]
    assert "no library" in problem and "libamdhip64" in problem


def test_packages_that_do_not_go_together(tank, monkeypatch):
    changes = {"iree-base-compiler": "3.9.0", "tank-runtime": "0.1.0"}
    installed = versions.tool_versions() | changes
    monkeypatch.setattr(versions, "tool_versions", lambda names: installed)
    report = tank("doctor", status=1)
    assert "both installed" in report and "its compiler 3.9.0" in report


def test_kernels_are_checked_and_a_wrong_one_is_named(tank, tmp_path):
    if not default_level().lanes:
        pytest.skip("This CPU has no kernels.")
    file = tmp_path / "kernels.reference"
    tank("doctor", "--kernels", "--target", "cpu", "--only", "join", "--record", file)
    report = tank("doctor", "--kernels", "--reference", file, "--json")
    assert [(each["name"], each["passed"]) for each in report["kernels"]] == [
        ("join", True),
        ("join-gate", True),
    ]
    suite, arrays = read_recording(file, KEY, Suite, "")
    write_recording(file, KEY, suite, arrays | {"1.expected.out": 1.001 * arrays["1.expected.out"]})
    assert "Problem: join-gate is off by 0.001" in tank("doctor", "--kernels", "--reference", file, status=1)
    assert "without --kernels" in tank("doctor", "--only", "join", status=2)
    assert "No case" in tank("doctor", "--kernels", "--only", "nothing", status=2)
