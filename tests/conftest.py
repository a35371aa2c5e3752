import contextlib
import gc
import importlib.metadata
import importlib.util
import json
import os
import shutil
from pathlib import Path

import filelock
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
    QUICK_COMPILING += " --xla_llvm_disable_expensive_passes=true"
    QUICK_COMPILING += " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "false"
# Writing a program to the compile cache adds a fifth to its cost, so only `writing_programs` does.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "1000"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, on the other worker's core
TESTS = Path(__file__).parent
PATHS = [str(TESTS.parent), str(TESTS), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))
gc.set_threshold(100_000, 20, 100)  # importing and tracing make millions of long-lived objects


# A group runs on one worker, whose memory has its programs. Any other module is a group by itself.
GROUPS = {
    "trained": ["accelerator", "resumed_training", "training"],  # and all that use `finished_run`
    "toy": ["extending", "pushing", "params_and_callbacks", "settings"],
    "random": [
        *("diffusion_decoder", "early_exit_and_batching", "editing", "guidance", "hub"),
        *("infilling", "joint", "lexical_constraints", "plan", "rules", "search", "text_guides"),
    ],
    "stored": ["next_token_head", "released_files", "storage"],
    "demo": ["selftest", "steering_manual"],
}
LONGEST = ["trained", "random", "notebooks", "toy", "stored", "demo", "next_token_decoder"]


def group_of(item):
    module = item.path.stem.removeprefix("test_")
    if "finished_run" in item.fixturenames and module != "processes":  # which has its own
        return "trained"
    return next((name for name, modules in GROUPS.items() if module in modules), module)


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start with the most numerous groups


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest groups start first, so that short ones are left to even out the workers."""
    ranks = {name: rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(group_of(item), len(ranks)))
    for item in items:
        if not item.get_closest_marker("torch"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not HAS_TORCH:
        pytest.skip("needs torch")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A folder that is new for each run of pytest, and the same for all of its workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def caches(shared_folder, tmp_path_factory):
    """Lets runs of the same tiny config share their compiled steps, and their tokens."""
    import jax

    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    compiled = str(shared_folder / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", compiled)


@contextlib.contextmanager
def writing_programs():
    """Keeps what is compiled meanwhile, for the many tests and processes that compile it again."""
    import jax

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with pytest.MonkeyPatch.context() as patch:
        pad_to_shared_shapes(patch)
        yield
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1000)


def pad_to_shared_shapes(monkeypatch):
    from ssd_jax.guidance.lexical import constraints
    from ssd_jax.nn.padding import bucket
    from ssd_jax.sampling import batching, plan

    for module in (batching, constraints, plan):
        monkeypatch.setattr(module, "bucket", lambda size: max(bucket(size), 32))


@pytest.fixture
def shared_shapes(request, monkeypatch):
    """Pads batches, texts and constraints further, so that one compiled sampler serves many tests.

    Padding changes no sample. A test of shapes, or of what compiles, is marked `exact_shapes`.
    """
    if not request.node.get_closest_marker("exact_shapes"):
        pad_to_shared_shapes(monkeypatch)


@pytest.fixture(scope="session")
def finished_run(shared_folder):
    """The work directory of `helpers.run_config()`. Read-only: `run` is a copy to change."""
    from helpers import run_config

    import ssd_jax

    workdir = shared_folder / "finished/run"
    with filelock.FileLock(shared_folder / "finished.lock"), writing_programs():
        if not (done := shared_folder / "finished.done").exists():
            ssd_jax.fit(run_config(), workdir)
            done.touch()
    return workdir


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def toy_run(tmp_path_factory):
    """The finished run of `toy_family.toy_config()`. Read-only: copy it to change it."""
    from toy_family import toy_config

    import ssd_jax

    with writing_programs():
        ssd_jax.fit(toy_config(), workdir := tmp_path_factory.mktemp("toy") / "run")
    return workdir


@pytest.fixture(scope="module")
def toy(toy_run):
    import ssd_jax

    return ssd_jax.load(toy_run)


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    """The folder of a random autoregressive model with a window of 20."""
    from helpers import AUTOREGRESSIVE, random_model, tiny_config

    folder = tmp_path_factory.mktemp("judge") / "model"
    random_model(tiny_config(AUTOREGRESSIVE)).save(folder)
    return folder


@pytest.fixture(scope="session")
def shallow_classifier(tmp_path_factory):
    """The folder of the reference classifier less its second layer. Its guides compile sooner."""
    from safetensors.numpy import load_file, save_file

    folder = shutil.copytree(
        TESTS / "reference/classifier", tmp_path_factory.mktemp("shallow") / "c"
    )
    tensors, config = folder / "model.safetensors", folder / "config.json"
    save_file({k: x for k, x in load_file(tensors).items() if ".layer.1." not in k}, tensors)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    return folder
