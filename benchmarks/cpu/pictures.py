"""Times SmolVLM from a request with a picture to its first token, on tank's server and on llama.cpp's.

    python -m benchmarks.cpu.pictures FOLDER [--types f16 q8_0] [--size 1600 400] [--threads N]

`llama-server` and `convert_hf_to_gguf.py` must be on the PATH, and the second needs `sentencepiece`.
FOLDER keeps the bundle and the GGUF files.
Each round has a new picture, which neither cache knows, and the two take turns. Both must name its colour.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import io
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from benchmarks.common.served import connect, objects, send, serving
from tank_runtime.machine.hardware import cpu_count

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "blue", "green", "yellow", "black", "purple")


def prepare(folder: Path, types: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "bundle").exists():
        build = ["build", MODEL, "--target", "cpu", "-o", folder / "bundle"]
        subprocess.run([sys.executable, "-m", "tank_runtime", *build], check=True)
    for kind in types:
        for name, flags in ((f"smolvlm-{kind}.gguf", []), (f"mmproj-smolvlm-{kind}.gguf", ["--mmproj"])):
            if not (folder / name).exists():
                source = snapshot_download(MODEL, ignore_patterns=["onnx/*"])
                script = Path(shutil.which("convert_hf_to_gguf.py") or "").resolve()
                command = [sys.executable, script, source, "--outfile", folder / name, "--outtype", kind]
                subprocess.run([*command, *flags], check=True)


@contextlib.contextmanager
def llama_server(folder: Path, kind: str, threads: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    files = ["-m", folder / f"smolvlm-{kind}.gguf", "--mmproj", folder / f"mmproj-smolvlm-{kind}.gguf"]
    command = ["llama-server", *files, "--port", port, "-t", threads, "-tb", threads, "-c", 4096, "-np", 1]
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    sys.exit("llama-server did not start.")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), connect(port) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def first_token(port: int, size: tuple[int, int], colour: str) -> tuple[float, int]:
    """Returns the seconds, and the prompt's length."""
    image, (width, height) = Image.new("RGB", size, "white"), size
    ImageDraw.Draw(image).rectangle((width // 8, height // 8, width * 7 // 8, height * 7 // 8), colour)
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    question = "What colour is the rectangle? Answer with one word."
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    with connect(port) as connection:
        start = time.perf_counter()
        send(
            connection, {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
        )
        (reply,) = objects(connection.getresponse())
    seconds, word = time.perf_counter() - start, reply["choices"][0]["message"]["content"]
    if word.strip().lower() != colour:
        sys.exit(f"The server on port {port} says {word!r} of a {colour} rectangle.")
    return seconds, reply["usage"]["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0"], help="of llama.cpp's files")
    parser.add_argument(
        "--size", nargs=2, type=int, default=(1600, 400), help="the picture's width and height"
    )
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--rounds", type=int, default=3, choices=range(len(COLOURS) + 1))
    args = parser.parse_args()
    prepare(args.folder, args.types)
    with contextlib.ExitStack() as stack:
        ports = {"tank": stack.enter_context(serving(args.folder / "bundle", "--threads", args.threads))}
        for kind in args.types:
            ports[f"llama.cpp {kind}"] = stack.enter_context(llama_server(args.folder, kind, args.threads))
        for colour in COLOURS[: args.rounds]:
            found = {name: first_token(port, tuple(args.size), colour) for name, port in ports.items()}
            for name, (seconds, tokens) in found.items():
                ratio = f", {seconds / found['tank'][0]:.2f} times tank's (goal: 1.5)" * (name != "tank")
                print(f"{name}: {seconds:.2f} s for {tokens} tokens{ratio}", flush=True)


if __name__ == "__main__":
    main()
