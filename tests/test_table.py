import logging

import pandas as pd
import pytest
import torch

from readers import table, table_file
from readers.data import Holdout
from utils.errors import UserError

LINES = ["Größe,mass,town,kind"] + [
    f"{i}.5,{1000 + 137 * (i % 11)},{['Köln', 'Bern', ''][i % 3]},{['a', 'None'][i % 2]}"
    for i in range(40)
]
LINES[5] = LINES[15] = LINES[25] = "NA,1200,Bern,a"
CLEAN = "\n".join(LINES) + "\n"
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(content, target="kind", **options):
        (tmp_path / "t.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return table.read(str(tmp_path / "t.csv"), target, Holdout(), **options)

    return read


def assert_same(first, second, **own_info):
    assert first.info == second.info | own_info
    for a, b in zip(first.splits.values(), second.splits.values(), strict=True):
        assert torch.equal(a.inputs, b.inputs) and torch.equal(a.targets, b.targets)


def test_what_is_understood(read, caplog):
    caplog.set_level(logging.INFO)
    data = read(CLEAN, target=" KIND ")
    size, mass, town = data.info["columns"]
    assert (data.info["classes"], data.info["input_shape"]) == (["None", "a"], [6])
    assert size["has_gaps"] and set(town["categories"]) == {"Köln", "Bern", ""}
    assert data.train.inputs[:, 2].mean().abs() < 1e-6  # fitted to the training rows
    assert "town   categories, 3" in caplog.text and "looks like an ID" not in caplog.text
    assert read(CLEAN, ignore=["Town"], categorical=["mass"]).info["input_shape"] == [13]


VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".5", ",5"),
    "thousands": SEMICOLONS.replace(".5", ",5").replace(";1", ";1."),
    "currency": SEMICOLONS.replace(";1", ";$1,"),
    "excel hint": "sep=;\n" + SEMICOLONS,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "kind,,,\nA survey, 2024\n\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "\n".join('"' + line.replace(",", '" , "') + '"' for line in LINES),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "pandas index": "\n".join(f"{i or ''},{line}" for i, line in enumerate(LINES)),
    "joined files": "\n".join([*LINES[:9], LINES[0], *LINES[9:]]),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "a stray spelling": CLEAN.replace("\n7.5,1959,Bern,None", "\n7.5,1959,BERN.,none"),
    "column order": "\n".join(",".join(line.split(",")[::-1]) for line in LINES),
    "other gaps": CLEAN.replace("NA,", "#N/A,"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it(read, name):
    assert VARIANTS[name] != CLEAN
    assert_same(
        read(VARIANTS[name]), read(CLEAN), decimal_comma=name in ("decimal commas", "thousands")
    )


def test_parquet(read, tmp_path):
    clean = read(CLEAN)
    frame = pd.read_csv(tmp_path / "t.csv", keep_default_na=False, na_values=["NA", ""])
    assert_same(read(frame.to_parquet()), clean)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("\n7.5", "\nseven"), {}, r"row 9: 'seven' in the numeric column 'Größe'"),
        (CLEAN.replace("\n7.5", "\ninf"), {}, "row 9: 'inf'"),
        (SEMICOLONS.replace(".5", "").replace(";1", ";1,"), {}, "set data.decimal"),
        (SEMICOLONS.replace(".5", "").replace(";1", ";1."), {}, "set data.decimal"),
        (CLEAN.replace("\n7.5", "\n7,5"), {}, "row 9 has 5 cells"),
        (CLEAN + "3.5,10", {}, "row 42 has 2 cells"),
        (CLEAN.replace("\n7.5", '\n"7.5'), {}, "row 9: .*unclosed"),
        (CLEAN.replace("mass", "town"), {}, "several columns named"),
        (CLEAN, {"target": "knid"}, r"did you mean kind\?"),
        (CLEAN.replace(",", " "), {}, "set data.separator"),
        (CLEAN, {"ignore": ["x"]}, "data.ignore: no column 'x'"),
        (CLEAN, {"target": "Größe"}, "task=regress"),
        (CLEAN, {"target_kind": "value"}, "task=classify"),
        (CLEAN, {"encoding": "ascii"}, "set data.encoding"),
        ("", {}, "no rows"),
        (b"PK\x03\x04...", {}, "save the table as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_unclear_is_named(read, content, options, message):
    with pytest.raises(UserError, match=message):
        read(content, **options)


def test_keys_settle_what_is_unclear(read):
    whole = SEMICOLONS.replace(".5", "")
    assert_same(read(whole.replace(";1", ";1,"), decimal="."), read(whole))
    data = read(CLEAN.replace("NA,", "unknown,"), missing=["unknown"])
    assert torch.equal(data.train.inputs, read(CLEAN).train.inputs)


def test_ids_are_warned_of_and_rows_without_a_target_dropped(read, caplog):
    lines = [f"{i or 'n'},{f'p{i}' if i else 'who'},{line}" for i, line in enumerate(LINES)]
    data = read("\n".join([*lines, "41,p41,1,1,Bern,"]))
    assert "'n' looks like an ID" in caplog.text and "'who' looks like an ID" in caplog.text
    assert "1 row(s) with no 'kind': 42" in caplog.text
    assert sum(map(len, data.splits.values())) == 40


def test_a_class_that_is_spelt_like_a_gap(read, caplog):
    regions = CLEAN.replace(",a\n", ",EU\n").replace("Köln,None", "Köln,NA")
    assert read(regions).info["classes"] == ["EU", "None"]
    assert "set data.also_classes=[NA]" in caplog.text
    data = read(regions, also_classes=["NA"])
    assert data.info["classes"] == ["EU", "NA", "None"] and data.info["columns"][0]["has_gaps"]


def new_inputs(tmp_path, info, content):
    (tmp_path / "new.csv").write_text(content)
    return [row.tolist() for _, row in table.read_inputs(str(tmp_path / "new.csv"), info)]


def test_a_constant_is_not_divided_by_its_rounding_error(read):
    dosed = "\n".join(f"{line},{0.1 if i else 'dose'}" for i, line in enumerate(LINES))
    assert_same(read(dosed), read(CLEAN))
    assert read(dosed, "dose", target_kind="value").info["target_std"] == [1]
    assert read(dosed.replace("Bern,a,0.1", "Bern,a,")).info["columns"][0]["std"] == 1


@pytest.mark.parametrize("spelling", ["-999", "-999.0", '"-999,00"'])
def test_a_code_for_a_gap_in_any_spelling(read, spelling):
    whole = CLEAN.replace(".5", "")
    for options in ({}, {"categorical": ["Größe"]}, {"target": "Größe", "target_kind": "value"}):
        coded = read(whole.replace("NA,", f"{spelling},"), missing=[-999], **options)
        comma = "," in spelling and not options  # only then is it in a numeric input column
        assert_same(coded, read(whole, missing=[-999], **options), decimal_comma=comma)


def test_new_rows_take_the_runs_decimal_comma(read, tmp_path):
    info = read(VARIANTS["thousands"]).info
    unclear = new_inputs(tmp_path, info, "Größe\tmass\ttown\n2\t1.137\tBern\n")
    assert unclear == new_inputs(tmp_path, info, "Größe,mass,town\n2,1137,Bern\n")


def test_a_row_is_read_the_same_whatever_rows_come_with_it(read, tmp_path):
    info = read(CLEAN.replace("Köln", "M").replace("Bern", "m")).info
    alone = "Größe,mass,town\n1,2,M\n"
    together = new_inputs(tmp_path, info, alone + "1,2,m\n" * 9)
    assert together[0] == new_inputs(tmp_path, info, alone)[0] != together[1]


def test_amounts_that_become_categories_are_named(read, caplog):
    with_units = CLEAN.replace(".5,", " mm,")
    read(with_units, categorical=["Größe"])
    assert "read as categories" not in caplog.text
    read(with_units)
    assert "'Größe' is read as categories" in caplog.text


def test_a_totals_row_is_named(read, caplog):
    read(CLEAN + "800,64000,,Total\n")
    assert "one example: 'Total' in row 42" in caplog.text


def test_own_splits(read, tmp_path):
    (tmp_path / "test.csv").write_text("kind,town,mass,Größe\na,Oslo,1,2\n")
    data = read(CLEAN, test_path=str(tmp_path / "test.csv"))
    assert [len(split) for split in data.splits.values()] == [36, 4, 1]
    assert not data.test.inputs[0, -3:].any()  # an unseen town


def test_a_file_past_the_limit(read, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        read(CLEAN)
