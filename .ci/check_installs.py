"""Installs tank as users do, and runs the README's main job from outside the checkout.

    python3 .ci/check_installs.py FOLDER

FOLDER/full is left as a venv with every dependency, for the tests to use. The model comes from Hugging Face.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
import tomllib
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT, WORK = Path(__file__).resolve().parents[1], Path(sys.argv[1]).resolve()
SETTING = ("--quant", "int8", "--head-quant", "int8")
MODEL, QUESTION, ANSWER = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "Paris"
LARGEST_SERVING_INSTALL = 250e6
ENVIRONMENT = os.environ | {"TANK_CACHE": str(WORK / "cache"), "PYTHONPATH": ""}
START = time.monotonic()


def run(*command: object, cwd: Path = WORK) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def require(passed: object, claim: str) -> None:
    print(f"{time.monotonic() - START:5.0f} s  {'ok' if passed else 'FAILED'}: {claim}", flush=True)
    if not passed:
        sys.exit(1)


def new_venv(name: str, *requirements: object) -> Path:
    run(sys.executable, "-m", "venv", name)
    run(WORK / name / "bin/pip", "install", *requirements)
    return WORK / name


def site_packages(venv: Path) -> Path:
    return next(venv.glob("lib/python*/site-packages"))


def commit_a_copy() -> Path:
    """The working tree as a repository of its own, so that changes count and builds leave nothing here."""
    git = ["git", f"--git-dir={WORK / 'origin.git'}", f"--work-tree={ROOT}"]
    run("git", "init", "--bare", "origin.git")
    if (excluded := ROOT / ".git/info/exclude").is_file():
        shutil.copy(excluded, WORK / "origin.git/info/exclude")
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=CI", "-c", "user.email=ci@example.invalid", "commit", "-m", "Copy", cwd=ROOT)
    run("git", "clone", "origin.git", "clone")
    return WORK / "clone"


def build_wheel(clone: Path) -> Path:
    tracked = run("git", "ls-files", cwd=clone).splitlines()
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", clone)
    (wheel,) = (WORK / "wheels").iterdir()
    folders = tomllib.loads((clone / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    wanted = {
        package + path.removeprefix(folder)
        for package, folder in folders.items()
        for path in tracked
        if path.startswith(f"{folder}/")
    }
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    require(packed == wanted, f"the wheel holds each file of the packages {sorted(packed ^ wanted) or ''}")
    return wheel


def check_git_install(full: Path) -> None:
    text = run(full / "bin/tank", "generate", MODEL, "--chat", *SETTING, "--prompt", QUESTION)
    require(ANSWER in text, "a git+file:// install runs the main job")
    require(
        "blk.N.attn_q.weight:qs" in run(full / "bin/tank", "inspect", "llama-3.1-8b-fp8"),
        "it has the presets",
    )


def check_wheel_install(wheel: Path, full: Path) -> None:
    """It borrows the dependencies, which take minutes to install. Its own packages come first."""
    venv = new_venv("wheel", "--no-deps", wheel)
    (site_packages(venv) / "dependencies.pth").write_text(f"{site_packages(full)}\n")
    origin = run(venv / "bin/python", "-c", "import tank_export; print(tank_export.__file__)")
    run(venv / "bin/tank", "build", MODEL, "-o", "bundle", *SETTING)
    text = run(venv / "bin/tank", "generate", "bundle", "--chat", "--prompt", QUESTION)
    require(ANSWER in text and origin.startswith(str(venv)), "a wheel runs the main job")


def check_serving_install(venv: Path) -> None:
    size = sum(512 * path.lstat().st_blocks for path in venv.rglob("*"))
    require(size < LARGEST_SERVING_INSTALL, f"the serving-only venv takes {size / 1e6:.0f} MB of disk")
    installed = json.loads(run(venv / "bin/tank", "doctor", "--json"))["versions"]
    require(not installed.keys() & {"torch", "triton", "iree-base-compiler"}, "it has no torch or compiler")
    bundle = (WORK / "bundle").rename(WORK / "moved bundle")
    command = [venv / "bin/tank", "serve", bundle, "--port", "0", "--json", "--api-key", "key"]
    with subprocess.Popen(command, cwd=WORK, env=ENVIRONMENT, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"] + "/v1/chat/completions"
            body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 16}
            request = urllib.request.Request(url, json.dumps(body).encode(), {"Authorization": "Bearer key"})
            reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
        finally:
            server.terminate()
    require(
        ANSWER in reply["choices"][0]["message"]["content"], "it serves a bundle that was built elsewhere"
    )


def main() -> None:
    clone = commit_a_copy()
    with ThreadPoolExecutor(2) as pool:
        # Compiling every file of torch and transformers would take longer than unpacking them.
        installing = pool.submit(new_venv, "full", "--no-compile", f"git+{(WORK / 'origin.git').as_uri()}")
        wheel, serving = build_wheel(clone), new_venv("serving", clone / "runtime")
        full = installing.result()
        from_git = pool.submit(check_git_install, full)
        check_wheel_install(wheel, full)
        from_git.result()
    check_serving_install(serving)


if __name__ == "__main__":
    main()
