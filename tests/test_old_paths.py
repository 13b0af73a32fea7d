"""Code and pickles that were written for the last release still find its modules."""

import pickle
import subprocess
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pkgutil import resolve_name

import pytest

from swinmesh import old_paths
from swinmesh.old_paths import CONTENTS, MODULES, NAMES
from tests import jobs

RELEASED = (jobs.ROOT / "tests/fixtures/modules-0.1.0.txt").read_text().split()

IMPORT = """
import sys
from importlib import import_module

def check(old):
    try:
        module = import_module(old)
    except ModuleNotFoundError as error:
        assert error.name.partition(".")[0] in ("nvidia", "onnx", "triton"), old
        return
    from swinmesh.old_paths import MODULES

    inside = old.removeprefix("swinmesh.")
    home = f"swinmesh.{MODULES[inside]}" if inside in MODULES else old
    assert module is import_module(home), old
    assert module.__name__ == module.__spec__.name == home, old
"""


def python(*arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=jobs.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_every_released_module_imports_as_the_module_that_it_has_become():
    python("-c", f"{IMPORT}\nfor old in sys.argv[1:]: check(old)", *RELEASED)


@pytest.mark.exhaustive
def test_each_released_module_can_be_the_first_that_is_imported():
    # Forks share the slow imports of other packages, and start without any of ours.
    script = """
import os, hydra, pydantic, timm, torch._dynamo, torch.distributed.checkpoint
for old in sys.argv[1:]:
    if not os.fork():
        check(old)
        os._exit(0)
    assert os.wait()[1] == 0, old
"""
    python("-c", IMPORT + script, *RELEASED)


def test_old_paths_hide_no_module_of_today():
    for old in MODULES:
        folder = jobs.ROOT.joinpath("swinmesh", *old.split(".")[:-1])
        spec = PathFinder.find_spec(old.rpartition(".")[2], [str(folder)])
        # A folder that holds only __pycache__, as a checkout leaves it, has no origin.
        assert spec is None or spec.origin is None, old


def test_from_imports_pickles_and_targets_work_without_torch():
    script = r"""
import pickle, pkgutil, sys
import swinmesh
from swinmesh.data import order
from swinmesh.tools.cli import main
import swinmesh.data.layouts.names as names

assert order.__name__ == "swinmesh.data.loading.sampler"
assert names is swinmesh.data.layouts.names is sys.modules["swinmesh.data.formats.names"]
assert pickle.loads(b"cswinmesh.data.order\nshuffled\n.") is order.shuffled
assert pkgutil.resolve_name("swinmesh.data.order.shuffled") is order.shuffled
assert "torch" not in sys.modules
"""
    python("-c", script)


def test_modules_that_have_become_packages_keep_their_contents():
    from swinmesh.swin.weights import load, load_weights
    from swinmesh.tools import eval, parts
    from swinmesh.tools.eval import command
    from swinmesh.tools.wiring import build

    assert (parts, eval.run, load_weights) == (build, command.run, load.load_weights)
    for package in CONTENTS:
        with pytest.raises(AttributeError, match=f"'swinmesh.{package}' has no attribute"):
            import_module(f"swinmesh.{package}").nothing  # noqa: B018


def test_an_instance_that_was_pickled_under_an_old_path_loads():
    from swinmesh.engine.hooks.ema import Ema

    old = pickle.dumps(Ema(0.9), protocol=0).replace(b"engine.hooks.ema", b"engine.ema")
    assert b"swinmesh.engine.ema" in old
    assert (type(pickle.loads(old)), pickle.loads(old).decay) == (Ema, 0.9)


def test_an_old_path_runs_as_a_script(tmp_path):
    (page := tmp_path / "page.md").write_text((jobs.ROOT / "docs/configuration.md").read_text())
    whole = page.read_text()
    page.write_text(whole[:-100])
    python("-m", "swinmesh.tools.help", page)
    assert len(page.read_text()) > len(whole) - 100


@pytest.mark.parametrize("path", NAMES)
def test_a_renamed_or_moved_name_is_found_in_its_old_module(path):
    module = pytest.importorskip(f"swinmesh.{path}")
    for name, home in NAMES[path].items():
        assert name not in vars(module), "it has this name again, so the entry has no effect"
        assert getattr(module, name) is resolve_name(f"swinmesh.{home}")


def test_a_modules_own_getattr_comes_first():
    assert old_paths._old_name("errors", lambda name: "own", "some") == "own"
