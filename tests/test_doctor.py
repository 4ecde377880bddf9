"""`tank doctor` and `tank --version`."""

from importlib import metadata

import pytest

from tank_runtime import hardware, versions
from tank_runtime.errors import DeviceError


@pytest.fixture
def amd(tmp_path, monkeypatch):
    """The kernel's description of a CPU and an MI300X."""
    files = {"0": "gfx_target_version 0", "1": "gfx_target_version 90402"}
    files |= {"0/mem_banks/0": "size_in_bytes 7", "1/mem_banks/0": "heap_type 1\nsize_in_bytes 206141652992"}
    for name, text in files.items():
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "properties").write_text(text + "\n")
    monkeypatch.setattr(hardware, "_HIP_NODES", tmp_path)
    monkeypatch.setattr(hardware, "cuda_gpu", lambda: None)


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
        if driver == "hip":
            raise DeviceError("no library")

    monkeypatch.setattr("tank_runtime.device.open_device", open_device)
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
