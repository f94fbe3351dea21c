"""Statistics over seeds and folds, cross-validation, and tables that fit or paste."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from readers.holdout import Holdout
from utils.base.errors import UserError
from utils.commands.tables import fitted, paper_table
from utils.records.ranking import (
    best_first,
    group_runs,
    half_width,
    lead,
    unpaired_half_width,
    verdict,
    verdicts,
)
from utils.records.summary import Summary


def width_of(result):
    low, high = result.confidence_interval()
    return pytest.approx((high - low) / 2, rel=1e-5)


@pytest.mark.parametrize("sizes", [(2, 2), (3, 2), (5, 9), (30, 4), (400, 500)])
def test_intervals_agree_with_scipy(sizes):
    first, second = (np.random.default_rng(n).normal(0, n, size) for n, size in enumerate(sizes, 1))
    assert half_width(first.tolist()) == width_of(stats.ttest_1samp(first, 0))
    welch = stats.ttest_ind(first, second, equal_var=False)
    assert unpaired_half_width(first.tolist(), second.tolist()) == width_of(welch)


def runs(label, scores, first_seed=0, mode="max", test=0.0):
    return [
        Summary(
            f"/s/{label}{seed}",
            "failed" if score is None else "finished",
            metric="m",
            mode=mode,
            score=score,
            test=test,
            settings={"name": "n", "seed": seed, "lr": label},
        )
        for seed, score in enumerate(scores, first_seed)
    ]


def ranked(*settings):
    return best_first(group_runs([run for setting in settings for run in setting]))


def test_the_luckiest_seed_and_the_test_score_do_not_choose():
    groups = ranked(runs("lucky", [99, 80, 81], test=100), runs("steady", [90, 91, 89]))
    assert [group.settings for group in groups] == [{"lr": "steady"}, {"lr": "lucky"}]
    assert "not clearly ahead" in verdict(groups)[1]
    assert ranked(runs("a", [1, 2], mode="min"), runs("b", [2, 3], mode="min"))[0].mean() == 1.5


def test_repeats_are_paired_where_they_can_be():
    low, high = [70, 80, 90, 60], [71, 81.2, 90.9, 61]
    groups = ranked(runs("low", low), runs("high", high))
    assert lead(*groups)[1] == width_of(stats.ttest_rel(high, low))
    assert "is clearly ahead" in verdict(groups)[1]
    assert "not clearly" in verdict(ranked(runs("low", low), runs("high", high, first_seed=9)))[1]
    assert "may be luck" in verdict(ranked(runs("a", [1]), runs("b", [2])))[1]
    assert "failed: seed=1" in verdict(ranked(runs("a", [9, None]), runs("b", [2, 3])))[1]


@pytest.mark.parametrize("seeds", [2, 3, 4, 5])
@pytest.mark.parametrize("accuracy", [0.9, 0.98])
def test_equal_settings_are_seldom_clearly_apart(seeds, accuracy):
    draws = np.random.default_rng(seeds).binomial(180, accuracy, (400, 2, seeds)) / 1.8
    said = [verdict(ranked(runs("a", a), runs("b", b)))[1] for a, b in draws.tolist()]
    assert sum("is clearly" in line for line in said) <= 0.05 * len(said)


def test_one_run_a_lucky_lead_and_a_run_made_twice_are_said():
    assert "one run against a mean of 3" in verdict(ranked(runs("a", [9]), runs("b", [1, 2, 3])))[1]
    assert "by 1 each time" in verdict(ranked(runs("a", [2, 3]), runs("b", [1, 2])))[1]
    assert ranked(runs("a", [1]), runs("a", [2]))[0].notes == "run again: seed=0"
    assert ranked(*[runs("a", [None])] * 3)[0].notes == "3 failed"


def test_a_tie_has_no_lead():
    assert "level with the next" in verdict(ranked(runs("a", [1, 2]), runs("b", [1, 2])))[1]


def test_each_data_set_has_its_own_winner():
    easy, hard = runs("a", [99]), runs("b", [60]) + runs("c", [70])
    for run in easy + hard:
        run.inputs = {"data.path": "same size"}
        run.settings |= {"data": "table", "data.path": "easy.csv" if run in easy else "hard.csv"}
    winner, _ = verdicts(group_runs(easy + hard))
    assert winner.startswith("n data=table data.path=hard.csv: Winner") and winner.endswith("lr=c")


def pasted(groups, form):
    """The table's lines, without the spaces that align its columns."""
    return [" ".join(line.split()) for line in paper_table(groups, form, []).splitlines()]


def test_text_that_looks_like_a_number_is_pasted_as_it_is():
    lines = pasted(ranked(runs("007", [2.5]), runs("1e3", [1.0])), "markdown")
    assert lines[2:4] == ["| 007 | 1 | 2.500 | 0.0 |", "| 1e3 | 1 | 1.000 | 0.0 |"]


def test_tables_to_paste():
    groups = ranked(runs("[a_b] 5% & |x| \\", [90.123, 90.456, 90.789]), runs("c", [1, None, 1.2]))
    latex, markdown = (pasted(groups, form) for form in ("latex", "markdown"))
    name = r"{[}a\_b] 5\% \& \textbar{}x\textbar{} \textbackslash{}"
    assert latex[5] == name + r" & 3 & 90.5 $\pm$ 0.8 & 0.0 $\pm$ 0.0 \\"
    assert markdown[2].startswith(r"| \[a\_b\] 5% \& \|x\| \\ | 3 | 90.5 ± 0.8 |")
    assert "2 (failed: seed=1)" in markdown[3]


def test_rows_fit_the_terminal(monkeypatch):
    table = [["name", "run", "settings"], ["bakomur", "x" * 40, "研究=1 " * 30]]
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert fitted(table, ["run"]).splitlines()[1] == "bakomur  " + "研究=1 " * 5 + "研究=…"


LABELS = np.repeat([0, 1, 2, 3], [52, 30, 17, 1])


def test_folds_are_stratified_and_hold_each_example_out_once():
    folds = [Holdout(folds=5, fold=fold).split(LABELS) for fold in range(5)]
    test = Holdout().split(LABELS)["test"]
    assert sorted([*test, *np.concatenate([fold["val"] for fold in folds])]) == list(range(100))
    for fold in folds:
        assert np.array_equal(fold["test"], test) and len(np.concatenate([*fold.values()])) == 100
        assert not {*fold["train"]} & {*fold["val"]}
    counts = np.array([np.bincount(LABELS[fold["val"]], minlength=4) for fold in folds])
    assert np.ptp(counts, axis=0).max() == 1
    with pytest.raises(UserError, match="leave yours out"):
        Holdout(folds=5, fold=0).split(LABELS, given=("val",))


def test_groups_and_times_stay_on_one_side():
    patients = np.random.default_rng(0).integers(20, size=100)
    folds = [Holdout(folds=3, fold=fold).split_groups(LABELS, patients) for fold in range(3)]
    for splits in [*folds, Holdout().split_groups(LABELS, patients)]:
        assert sum(len({*patients[rows]}) for rows in splits.values()) == 20
    assert sum(len(fold["val"]) for fold in folds) + len(folds[0]["test"]) == 100
    train, test, val = (patients[rows] for rows in Holdout().split_by_time(patients).values())
    assert train.max() < val.min() <= val.max() < test.min() and 10 <= len(test) < 20


def test_a_sweep_over_folds_and_its_short_names(project):
    project.write("t.csv", "x,y\n" + "".join(f"{i**2},{i > 20}\n" for i in range(40)))
    args = ["data=table", "data.path=t.csv", "data.target=y", "epochs=1", "holdout.folds=2"]
    assert "give both" in project.refuses("train.py", *args)
    sweep = ["-m", "hydra.sweep.dir=outputs/s", "holdout.fold=0,1", "optimizer.lr=0.01,1e30"]
    table = project.run("train.py", *sweep, *args, status=1).out
    assert re.search(r"\n1 +0,2 +n=2 .*optimizer.lr=0.01\n- +1,3 +n=0; 2 failed", table)
    fits = [json.loads((project / f"outputs/s/{job}/data.json").read_text()) for job in (0, 2)]
    assert fits[0]["columns"][0]["mean"] != fits[1]["columns"][0]["mean"]
    (project / "outputs/s/2").rename(project / "elsewhere")
    assert "missing: seed=0 holdout.fold=1" in project.runs("list", "--markdown").out
    name = re.search(r"(\w+) +outputs/s/0 ", project.runs("list").out)[1]
    for command in (f"show {name}", f"diff {name} latest", f"resume {name}", f"report {name}"):
        project.runs(*command.split())
    assert (
        json.loads(project.run("eval.py", name, "--split", "val", "--json").out)["examples"] == 18
    )
    project.train("next", *args[:-1], f"init_from={name}")
    assert "init_from: outputs/s/0" in (project / "next/config.yaml").read_text()
