"""What makes two runs the same experiment."""

from utils.records.signature import signature

CONFIG = {"name": "n", "seed": 1, "lr": 0.1, "data": {"path": "a.csv"}, "log_every": 5}
ATTEMPT = {"script": "train.py", "processes": 1, "inputs": {"data.path": "abc"}, "folder": "/a"}


def test_places_free_settings_and_usual_values_make_no_difference():
    here = signature(CONFIG | {"out": "/a/x"}, ATTEMPT)
    moved = {"out": "/b/x", "data": {"path": "b.csv"}, "log_every": 9, "tf32": False}
    assert here == signature(CONFIG | moved, ATTEMPT | {"folder": "/b"})


def test_each_part_tells_runs_apart():
    usual = signature(CONFIG, ATTEMPT)
    for change in ({"name": "m"}, {"seed": 2}, {"lr": 0.2}, {"tf32": True}):
        assert signature(CONFIG | change, ATTEMPT) != usual, change
    for change in ({"script": "fit.py"}, {"processes": 2}, {"inputs": {"data.path": "xyz"}}):
        assert signature(CONFIG, ATTEMPT | change) != usual, change


def test_a_resume_may_change_the_rounding():
    other = signature(CONFIG | {"tf32": True}, ATTEMPT | {"processes": 2})
    assert other.settings == signature(CONFIG, ATTEMPT).settings
