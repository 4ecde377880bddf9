import functools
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
    """Builds the toy once for each set of build options. Do not change the bundle that it returns."""
    import tank_export

    @functools.cache
    def build(options):
        folder = tmp_path_factory.mktemp("bundle") / "bundle"
        tank_export.build(str(toy.folder), folder, **dict(options))
        return folder

    defaults = {"target": "cpu", "dtype": "f32", "page_size": 16, "batch_sizes": (1, 3)}
    return lambda **options: build(tuple(sorted((defaults | options).items())))
