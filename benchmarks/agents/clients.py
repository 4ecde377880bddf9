"""Four coding agents from npm, and how each is pointed at a server, as docs/agents.md describes."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

PACKAGES = [
    "@openai/codex@0.177", "opencode-ai@1.19", "@anthropic-ai/claude-code@2.1",
    "ai@6", "@ai-sdk/openai@3", "zod@4",
]  # fmt: skip
MODEL, KEY = "toy", "local"
TASK = "Read note.txt, change the colour in it to blue, and tell me what it was."
#: A client's command and its environment variables.
Launch = tuple[list[str], dict[str, str]]


def install(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *PACKAGES], check=True)


def _codex(modules: Path, url: str) -> Launch:
    provider = f'model_providers.tank={{name="tank", base_url="{url}/v1", wire_api="responses"}}'
    options = ["-c", provider, "-c", "model_provider=tank", "-m", MODEL, "--sandbox", "workspace-write"]
    return [str(modules / ".bin/codex"), "exec", "--skip-git-repo-check", *options, TASK], {}


def _opencode(modules: Path, url: str) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {MODEL: {}},
    }
    variables = {"OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {"tank": provider}})}
    # With no network, it would wait for its catalogue of hosted models.
    variables["OPENCODE_DISABLE_MODELS_FETCH"] = "1"
    return [str(modules / ".bin/opencode"), "run", "-m", f"tank/{MODEL}", TASK], variables


def _claude(modules: Path, url: str) -> Launch:
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": MODEL}
    variables |= {"ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return [str(modules / ".bin/claude"), "-p", TASK, "--allowedTools", "Read,Edit"], variables


def _ai_sdk(modules: Path, url: str) -> Launch:
    script = Path(__file__).with_name("ai_sdk.cjs")
    return ["node", str(script), f"{url}/v1", MODEL, TASK], {"NODE_PATH": str(modules), "OPENAI_API_KEY": KEY}


CLIENTS: dict[str, Callable[[Path, str], Launch]] = {
    "codex": _codex,
    "opencode": _opencode,
    "claude": _claude,
    "ai-sdk": _ai_sdk,
}


def run(name: str, folder: Path, url: str, home: Path, project: Path) -> subprocess.CompletedProcess[str]:
    """Gives the task to one client, which gets an empty home and none of the caller's environment."""
    command, variables = CLIENTS[name](folder / "node_modules", url)
    node = Path(shutil.which("node") or "node").parent
    variables |= {"HOME": str(home), "PATH": f"{node}{os.pathsep}{os.defpath}"}
    return subprocess.run(
        command,
        cwd=project,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
