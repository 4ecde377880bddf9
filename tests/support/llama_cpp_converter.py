"""Runs llama.cpp's `convert_hf_to_gguf.py` on many toys in one process, since it takes seconds to start."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def convert(jobs):
    """Each job is a folder, the file to write, and flags. `--raw-config` is our own flag: see `_run`."""
    script = shutil.which("convert_hf_to_gguf.py")
    if script is None:
        pytest.skip("needs llama.cpp's converter")
    # It brings its own version of the gguf package, so it cannot share our process.
    command = [sys.executable, "-P", __file__, Path(script).resolve().parent, json.dumps(jobs, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def _run(home, jobs):
    sys.path.insert(0, home)
    import convert_hf_to_gguf  # isort: skip
    from conversion import base, load_all_models

    def drop_tokenizer(cls):
        cls.set_vocab = base.TextModel._set_vocab_none
        for subclass in cls.__subclasses__():
            drop_tokenizer(subclass)

    load_all_models()
    # It knows tokenizers by a hash, and would refuse a toy's.
    drop_tokenizer(base.TextModel)
    auto_config = base.AutoConfig
    for folder, file, *flags in jobs:
        # Without AutoConfig it takes config.json as it is spelled, as it does under transformers 4.
        base.AutoConfig = None if "--raw-config" in flags else auto_config
        flags = [flag for flag in flags if flag != "--raw-config"]
        sys.argv[1:] = [folder, "--outfile", file, "--outtype", "f32", *flags]
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _run(sys.argv[1], json.loads(sys.argv[2]))
