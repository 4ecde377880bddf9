import functools
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from toys import write_toy


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The toy Llama: its checkpoint folder, and its model in transformers."""
    folder = tmp_path_factory.mktemp("toy")
    return SimpleNamespace(folder=folder, model=write_toy(folder))


@pytest.fixture(scope="session")
def toy_bundle(toy, tmp_path_factory):
    """Builds the toy once for each set of build options. Do not change the bundle that it returns.

    If TANK_TEST_BUNDLES names a folder, bundles are kept there between runs, however the code changes.
    """
    import tank_export

    @functools.cache
    def build(options):
        parent = Path(os.environ.get("TANK_TEST_BUNDLES") or tmp_path_factory.mktemp("bundle"))
        folder = parent / re.sub(r"\W+", "-", str(options)).strip("-")
        if not folder.exists():
            tank_export.build(str(toy.folder), folder, **dict(options))
        return folder

    defaults = {"target": "cpu", "dtype": "f32", "page_size": 16, "batch_sizes": (1, 3)}
    return lambda **options: build(tuple(sorted((defaults | options).items())))
