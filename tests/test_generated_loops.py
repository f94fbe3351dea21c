"""A slice of the generated loops. benchmarks/resumes.py runs a thousand."""

from loop_generator import FORGOTTEN, LOOPS, TABLES, generate, judge

SEEDS = [*range(36), 47]  # that one has a pending gradient on a weight that is not tracked


def test_each_loop_resumes_exactly_or_names_the_cause(tmp_path):
    verdicts = {seed: judge(seed, tmp_path / str(seed)) for seed in SEEDS}
    bad = [f"seed {seed} {v}" for seed, v in verdicts.items() if v.kind in ("silent", "accused")]
    assert not bad, "\n".join(bad)
    assert {verdict.kind for verdict in verdicts.values()} == {"exact", "named"}


def test_a_seed_fixes_the_script_and_a_thousand_use_every_habit():
    scripts = [generate(seed) for seed in range(1000)]
    assert scripts[:10] == [generate(seed) for seed in range(10)]
    habits = [habit for table, _, _ in TABLES for habit in table] + FORGOTTEN
    used = {name for script in scripts for name in script.habits}
    assert used >= {*LOOPS, *(habit.name for habit in habits)}
