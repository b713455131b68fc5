"""A fit saved by an earlier release opens whole, and an edited file cannot make the reader set memory aside."""

import json
import runpy
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.saving.files import digest

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

HERE = Path(__file__).parent
answers = runpy.run_path(HERE / "record_answers.py")["answers"]
RECORDED = {
    HERE / folder / name: recorded
    for folder in ("format_1", "format_2")
    for name, recorded in json.loads((HERE / f"{folder}_answers.json").read_text()).items()
}


def short(path):
    return f"{path.parent.name}/{path.stem}"


@pytest.mark.parametrize("path", RECORDED, ids=short)
def test_an_older_file_answers_as_it_did_in_its_release(path, tmp_path):
    bh.load(path).save(again := tmp_path / "again.json")
    for found in (answers(path), answers(again)):
        for name, expected in RECORDED[path].items():
            assert_allclose(found[name], expected, rtol=1e-9, err_msg=name)


def shapes_in(value):
    """Every list in a record that declares a shape."""
    if isinstance(value, dict):
        if "shape" in value:
            yield value["shape"]
        if value.get("type") == "sparse":
            yield value["entries"][-1]
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from shapes_in(each)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("name", ["format_1/lm-restricted", "format_1/ridge", "format_2/lm-nested-clusters"])
def test_every_declared_shape_is_checked(name, converted, tmp_path):
    source, edited = HERE / f"{name}.json", tmp_path / "edited.json"
    if converted:
        bh.load(source).save(source := tmp_path / "new.json")
    saved = json.loads(source.read_text())
    shapes = list(shapes_in(saved))
    assert len(shapes) > 10
    for shape in shapes:
        for axis, length in enumerate(shape):
            for wrong in (10**11, length + 1):
                shape[axis] = wrong
                edited.write_text(json.dumps({**saved, "sha256": digest(saved["design"], saved["fit"])}))
                if wrong > 10**6 or 0 not in shape:
                    with pytest.raises(bh.DataError, match="damaged"):
                        bh.load(edited)
            shape[axis] = length
