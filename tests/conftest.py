import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path

import pytest

# Before JAX is imported. Subprocesses inherit these.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
HAS_TORCH = importlib.util.find_spec("torch") is not None
if not HAS_TORCH:  # only the tests against PyTorch download anything
    os.environ["HF_HUB_OFFLINE"] = "1"
# The models here are tiny, so compiling is nearly all of the time.
QUICK_COMPILING = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # an unknown flag is fatal
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not HAS_TORCH:
        pytest.skip("needs torch")


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Lets runs of the same tiny config share their compiled steps, and their tokens."""
    import jax

    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    own = tmp_path_factory.getbasetemp()
    compiled = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", compiled)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The work directory of `helpers.run_config()`. Read-only: `run` is a copy to change."""
    from helpers import run_config

    import ssd_jax

    workdir = tmp_path_factory.mktemp("finished") / "run"
    ssd_jax.fit(run_config(), workdir)
    return workdir


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    """The folder of a random autoregressive model with a window of 20."""
    from helpers import AUTOREGRESSIVE, random_model, tiny_config

    folder = tmp_path_factory.mktemp("judge") / "model"
    random_model(tiny_config(AUTOREGRESSIVE)).save(folder)
    return folder
