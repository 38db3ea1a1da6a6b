import pytest

from edgefl.storage.exporting import new_bundle
from edgefl_models.spec import SPEC_FILE, WEIGHTS_FILE


def write(path, weights, **options):
    with new_bundle(path, **options) as folder:
        (folder / SPEC_FILE).write_text("{}")
        (folder / WEIGHTS_FILE).write_text(weights)
        if not weights:
            raise OSError("the disk is full")


def held(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != SPEC_FILE)
    return {str(file.parent.relative_to(folder)): file.read_text() for file in files}


def test_no_model_is_lost_to_a_later_one_and_the_same_one_is_kept_once(tmp_path):
    for weights in ("first", "second", "second", "third"):
        write(tmp_path / "model", weights)
    with pytest.raises(OSError, match="full"):
        write(tmp_path / "model", "")
    assert held(tmp_path) == {
        "model": "third",
        "model.earlier/1": "first",
        "model.earlier/2": "second",
    }


def test_an_earlier_runs_report_stays_with_its_model(tmp_path):
    for weights in ("first", "second"):
        write(tmp_path / "model", weights, beside=["report.json"])
        (tmp_path / "report.json").write_text(f"of the {weights}")
    assert held(tmp_path) == {
        ".": "of the second",
        "model": "second",
        "earlier/1": "of the first",
        "earlier/1/model": "first",
    }
