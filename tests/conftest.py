import gc
import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from support.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from support.toys import write_toy
from tank_runtime.cli import main

# A shell starts a background job with Ctrl-C ignored, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With torch and transformers loaded, a full collection takes a second, and tracing would start many.
gc.set_threshold(50_000, 20, 20)


def shared_folder(tmp_path_factory):
    """The folder of this run, which all workers have in common."""
    run = tmp_path_factory.getbasetemp()
    return run.parent if "PYTEST_XDIST_WORKER" in os.environ else run


@pytest.fixture(scope="session", autouse=True)
def one_kernel_cache(tmp_path_factory):
    """All tests share their kernels, also those that have a TANK_CACHE of their own."""
    os.environ.setdefault("TANK_KERNEL_CACHE", str(shared_folder(tmp_path_factory) / "kernels"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The toy Llama: its checkpoint folder, and its model in transformers."""
    folder = tmp_path_factory.mktemp("toy")
    return SimpleNamespace(folder=folder, model=write_toy(folder))


@pytest.fixture(autouse=True)
def toy_stays_as_it_is(request):
    """A test that changed the shared toy would fail other tests, and only in some orders."""
    model = request.getfixturevalue("toy").model if "toy" in request.fixturenames else None
    before = model and {name: tensor.clone() for name, tensor in model.state_dict().items()}
    yield
    assert not model or all(model.state_dict()[name].equal(each) for name, each in before.items())


@pytest.fixture(scope="session")
def toy_bundle(toy, tmp_path_factory):
    """Builds the toy once for all workers, for each set of options. Do not change the bundle that it returns.

    If TANK_TEST_BUNDLES names a folder, bundles are kept there between runs, however the code changes.
    """
    import tank_export

    parent = Path(os.environ.get("TANK_TEST_BUNDLES") or shared_folder(tmp_path_factory) / "bundles")

    def build(**given):
        options = {"target": "cpu", "dtype": "f32", "page_size": 16, "batch_sizes": (1, 3)} | given
        folder = parent / re.sub(r"\W+", "-", str(sorted(options.items()))).strip("-")
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                tank_export.build(str(toy.folder), folder, **options)
        return folder

    return build


@pytest.fixture
def tank(capsys):
    """Runs a command in this process. Gives its output, parsed if it is JSON, or else its error."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert found == status, out + err
        if status == 2:
            assert out == ""
            return err
        return json.loads(out) if "--json" in arguments else out

    return run
