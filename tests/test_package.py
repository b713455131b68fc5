"""The package as a whole: its layers, its imports, and its manners in other people's programs."""

import ast
import graphlib
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import mixed_frame
from threadpoolctl import threadpool_info

import betahat as bh

PACKAGE = Path(bh.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"


def layers():
    """Each part's layer, from the table on the architecture page."""
    rows = re.findall(r"^\| (\d+) \| (`.*?) \|", (DOCS / "architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
    return {name: int(layer) for layer, names in rows for name in re.findall(r"`(\w+)", names)}


def imported_parts(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.startswith("betahat."):
        yield node.module.split(".")[1]
    for child in ast.iter_child_nodes(node):
        yield from imported_parts(child)


def test_imports_run_one_way():
    layer, uses = layers(), set()
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            uses |= {
                (part, used) for used in imported_parts(ast.parse(path.read_text(encoding="utf-8"))) if used != part
            }
    assert len(uses) > 40
    assert [(part, used) for part, used in sorted(uses) if layer[used] >= layer[part]] == []


def module_name(path):
    return ".".join(("betahat", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__")


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checking alone, count too."""
    paths, uses = {module_name(path): path for path in PACKAGE.rglob("*.py")}, {}
    for name, path in paths.items():
        imports = [n for n in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(n, ast.ImportFrom)]
        named = {each for node in imports for each in (node.module, *(f"{node.module}.{a.name}" for a in node.names))}
        uses[name] = named & paths.keys() - {name}
    assert sum(map(len, uses.values())) > 500
    graphlib.TopologicalSorter(uses).prepare()  # raises a CycleError that lists the circle


def test_a_small_file_needs_no_heavy_import(penguins_path):
    script = (
        f"import sys, betahat as bh; print(bh.lm('body_mass_g ~ species', {str(penguins_path)!r}));"
        "print(sorted({'pandas', 'scipy.stats', 'scipy.optimize', 'matplotlib'} & set(sys.modules)))"
    )
    printed = subprocess.run([sys.executable, "-X", "utf8", "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines()[-1] == "[]"


def test_a_missing_extra_names_its_install_command(penguins, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        bh.lm("body_mass_g ~ species", penguins).plot()


MODELS = {
    "lm": lambda d: bh.lm("y ~ ns(x, df=3) + a", d, weights="w").robust("CR2", cluster="b"),
    "restricted": lambda d: bh.lm("y ~ x + z", d, restrict="x + z = 0"),
    "gls": lambda d: bh.gls("y ~ x", d, cov=bh.AR1()),
    "glm": lambda d: bh.glm("I(y > 6) ~ x + a", d, family="binomial", link="probit"),
    # A level with an even number of rows has many medians. At this quantile the minimum is unique.
    "rq": lambda d: bh.rq("y ~ x + a", d, tau=1 / np.pi),
    "rlm": lambda d: bh.rlm("y ~ x + a", d),
    "nls": lambda d: bh.nls("y ~ k * exp(r * x)", d, start={"k": 3, "r": 0.1}),
    "ridge": lambda d: bh.ridge("y ~ x + z", d),
}


@pytest.mark.parametrize("model", MODELS)
def test_fits_pickle(rng, model):
    frame = mixed_frame(rng, 120)
    fit = MODELS[model](frame)
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy) == str(fit)
    assert_array_equal(copy.predict(frame), fit.predict(frame))
    assert_array_equal(copy.residuals, fit.residuals)


def test_other_results_pickle(rng, penguins_path):
    frame = mixed_frame(rng, 120)
    results = [
        bh.lm("body_mass_g ~ species", penguins_path),
        bh.lm("y ~ x", frame, by="b"),
        bh.rq("y ~ x", frame, tau=[0.2, 0.8]),
        bh.lm("log(w) ~ a", frame).means("a", scale="response"),
        bh.select("y ~ x + z + u", frame),
        bh.boxcox("w ~ x", frame),
        bh.simulate("y ~ x", frame, coef=[1, 2], reps=50, seed=1),
    ]
    for result in results:
        assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_threads_get_the_serial_answers_and_leave_no_state_behind(rng):
    frame = mixed_frame(rng, 70_000, (30, 4, 2))
    jobs = [MODELS[name] for name in ("lm", "glm", "rlm", "restricted", "gls", "rq")]
    expected = [job(frame).coef for job in jobs]

    def state():
        return [library["num_threads"] for library in threadpool_info()], np.geterr(), np.random.get_state()[1].tolist()

    before = state()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: job(frame).coef, jobs * 2))
    for coef, serial in zip(found, expected * 2, strict=True):
        assert_allclose(coef, serial, rtol=1e-7)
    with pytest.raises(bh.DataError):
        bh.lm("y ~ log(z)", frame)
    assert state() == before
