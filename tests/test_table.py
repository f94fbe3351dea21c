import logging
import re

import pandas as pd
import pytest
import torch

from readers import table, table_file
from readers.holdout import Holdout
from utils.base.errors import UserError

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
    assert "town   categories, 3" in caplog.text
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


def test_utf16_without_a_mark_is_read_once_its_byte_order_is_given(read):
    with pytest.raises(UserError, match="data.encoding=utf-16-le"):
        read(CLEAN.encode("utf-16-le"))
    assert_same(read(CLEAN.encode("utf-16-le"), encoding="utf-16-le"), read(CLEAN))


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


def test_ids_and_rows_without_a_target_are_left_out(read, caplog):
    caplog.set_level(logging.INFO)
    lines = [f"{i or 'n'},{f'p{i}' if i else 'who'},{line}" for i, line in enumerate(LINES)]
    data = read("\n".join([*lines, "41,p41,1,1,Bern,"]))
    assert [column["name"] for column in data.info["columns"]] == ["Größe", "mass", "town"]
    assert "1 row(s) with no 'kind': 42" in caplog.text
    assert sum(map(len, data.splits.values())) == 40


def test_a_class_that_is_spelt_like_a_gap(read):
    regions = CLEAN.replace(",a\n", ",EU\n").replace("Köln,None", "Köln,NA")
    assert read(regions).info["classes"] == ["EU", "None"]
    assert read(regions).questions[0].answers["Yes"] == "'data.also_classes=[NA]'"
    assert not read(regions, missing=["NA"]).questions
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


def test_amounts_with_one_unit_are_numbers_and_with_several_a_question(read):
    with_units = CLEAN.replace(".5,", ".5 mm,")
    assert torch.equal(read(with_units).train.inputs, read(CLEAN).train.inputs)
    several = with_units.replace("1.5 mm", "1.5 cm")
    assert "'Größe' holds amounts in several units" in read(several).questions[0].text
    assert not read(several, categorical=["Größe"]).questions


def test_a_totals_row_is_left_out(read):
    total = sum(int(line.split(",")[1]) for line in LINES[1:])
    assert_same(read(f"{CLEAN}1,{total},,Total\n"), read(CLEAN))
    assert "Total" in read(f"{CLEAN}1,{total + 99},,Total\n").info["classes"]


def test_own_splits(read, tmp_path):
    (tmp_path / "test.csv").write_text("kind,town,mass,Größe\na,Oslo,1,2\n")
    data = read(CLEAN, test_path=str(tmp_path / "test.csv"))
    assert [len(split) for split in data.splits.values()] == [36, 4, 1]
    assert not data.test.inputs[0, -3:].any()  # an unseen town


def test_a_file_past_the_limit(read, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        read(CLEAN)


HEADERLESS = "\n".join(LINES[1:]) + "\n"


def test_a_file_without_a_header(read, tmp_path):
    for content, target in ((HEADERLESS, 3), (HEADERLESS, "a"), ("1.5,3\n2.5,1\n3,3\n", 3)):
        with pytest.raises(UserError, match="seems to have no header.*data.header=false"):
            read(content, target)
    data, named = read(HEADERLESS, 3, header=False), read(CLEAN)
    assert torch.equal(data.train.inputs, named.train.inputs)
    info = read(HEADERLESS, 1, header=False, target_kind="value").info
    assert new_inputs(tmp_path, info, "2,Bern,a\n") == new_inputs(tmp_path, info, "2,9,Bern,a\n")
    years = "2021,2022,2023\n" + "".join(f"{i},{i % 7},{i % 2}\n" for i in range(30))
    assert read(years, 2023).info["classes"] == ["0", "1"]


def test_a_header_is_never_taken_from_a_later_row(read):
    lines = [f"{i % 9}.34,{i % 31 + 4},0.{i % 7}1,{1000 + 37 * i}.3" for i in range(120)]
    lines[25] = "2.5,3,,1500.5"
    with pytest.raises(UserError, match="data.header=false"):
        read("\n".join(lines), 3, target_kind="value")
    with pytest.raises(UserError, match="no column 3 .a position needs data.header=false"):
        read("\n".join(["a,b,c,d", *lines]), 3, target_kind="value")
    with pytest.raises(UserError, match="no column 'red'"):
        read("\n".join(["x,colour", *(f"{i},{['red', 'blue'][i % 2]}" for i in range(30))]), "red")
    assert read("\n".join([",,c,y", *lines]), "y", target_kind="value").info["input_shape"] == [1]
    data = read("\n".join([",,,7.5", *lines]), 3, header=False, target_kind="value")
    assert sum(map(len, data.splits.values())) == 121


def test_numbered_classes_are_in_the_order_of_their_numbers(read):
    text = "x,kind\n" + "".join(f"{i}.5,{i % 12}\n" for i in range(120))
    data = read(text)
    assert data.info["classes"] == [str(number) for number in range(12)]
    stored = data.info | {"classes": sorted(data.info["classes"])}
    again = read(text, fitted=stored)
    assert [stored["classes"][n] for n in again.test.targets] == [
        str(n) for n in data.test.targets.tolist()
    ]


def test_a_gap_that_training_had_none_of_is_the_rows_problem(read, tmp_path):
    info = read(CLEAN.replace(",,", ",Oslo,")).info
    (tmp_path / "new.csv").write_text("Größe,mass,town\n,1000,Bern\n1,,Bern\n1,1000,\n")
    rows = [row for row, _ in table.read_inputs(str(tmp_path / "new.csv"), info)]
    assert [row.get("problem", "").partition(" is missing")[0] for row in rows] == [
        "",
        "'mass'",
        "'town'",
    ]


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("end", [8, 30])
def test_stray_quotes_swallow_no_rows(read, separator, end):
    lines = [f"{i % 2},{i % 5},note" for i in range(40)]
    lines[7], lines[end] = '1,2,"so he said', '0,3,a nail of 2"'
    text = "\n".join(["kind,x,note", *lines]).replace(",", separator)
    with pytest.raises(UserError, match=f"row 9: .* {end - 7} more rows.*data.quotes=false"):
        read(text)
    sizes = [sum(map(len, read(text, quotes=quotes).splits.values())) for quotes in (False, True)]
    assert sizes == [40, 47 - end]


def test_text_over_several_lines_is_one_cell(read):
    lines = [f'{i % 2},"Dear {i % 3},\nthanks{", again" * (i % 2)}"' for i in range(40)]
    assert sum(map(len, read("\n".join(["kind,letter", *lines])).splits.values())) == 40


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2", "has 2 cells"),
        ("1,2,a,4", "has 4 cells"),
        ("1,2,a,,5", "has 5"),
        ("x,2,a", "'x' in"),
    ],
)
def test_a_fault_far_down_is_found(read, row, message):
    lines = ["u,v,kind", *(f"{i},{i % 9}.5,{'ab'[i % 2]}" for i in range(3000))]
    with pytest.raises(UserError, match=f"row 3002.* {message}"):
        read("\n".join([*lines, row, lines[1]]))


def test_a_spelling_that_changes_far_down_and_a_table_too_large_to_expand(read, monkeypatch):
    lines = ["u,v,kind", *(f"{i % 900},{'pqr'[i % 3]},{'ab'[i % 2]}" for i in range(3000))]
    monkeypatch.setattr(table_file, "CHUNK_CELLS", 4000)
    plain = read("\n".join([*lines, "1234,p,a", "NA,q,b"]))
    odd = "\n".join([*lines, "", lines[0], '"$1,234.00",p,a,,', "n/A,q,b"])
    assert_same(read(odd), plain)
    monkeypatch.setattr(table, "EXPANDED_AT_ONCE", 0)
    train = read(odd).train
    assert train.inputs.shape[1] == 2
    assert torch.equal(train.get_batch(torch.arange(len(train)))[0], plain.train.inputs)


TIMES = pd.date_range("2023-01-01", periods=400, freq="25h")


def with_dates(form, times=TIMES):
    return "when;kind\n" + "".join(f"{t:{form}};{'ab'[t.weekday() > 4]}\n" for t in times)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S.000+02:00",
        "%Y-%m-%d %H:%M:%S+02",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d/%m/%y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "%a, %d %b %Y %H:%M:%S",
        "%B %d, %Y %H:%M",
    ],
)
def test_dates_in_the_usual_spellings(read, form):
    data, iso = read(with_dates(form)), read(with_dates("%Y-%m-%d %H:%M"))
    assert data.info["columns"][0]["cycles"] == ["hour", "weekday", "season"]
    assert torch.equal(data.train.inputs, iso.train.inputs)
    assert torch.equal(data.train.inputs[:, 10:12].sum(1).long(), data.train.targets)  # weekends


@pytest.mark.parametrize("last", ["2030-01-01 10:00+05:00", "1 Jan 2030 10:00", "soon"])
def test_times_whose_spelling_changes_far_down(read, last):
    text = with_dates("%F %R", pd.date_range("2023-01-01", periods=1200, freq="25h"))
    if last == "soon":
        with pytest.raises(UserError, match="row 1202: 'soon' in the date column"):
            read(f"{text}{last};a\n")
    else:
        assert_same(read(f"{text}{last};a\n"), read(f"{text}2030-01-01 10:00;a\n"))


def test_unclear_dates_are_asked_for_and_earlier_fits_stand(read, tmp_path):
    early = TIMES[TIMES.day <= 12]
    with pytest.raises(UserError, match="in 02/01/2023 the day could be .* data.day_first"):
        read(with_dates("%d/%m/%Y", early))
    data, iso = read(with_dates("%d/%m/%Y", early), day_first=True), read(with_dates("%F", early))
    assert torch.equal(data.train.inputs, iso.train.inputs)
    spelt = [
        new_inputs(tmp_path, data.info, f"when\n{day}\n") for day in ("03/02/2023", "2023-02-03")
    ]
    assert spelt[0] == spelt[1]
    with pytest.raises(UserError, match="row 402: 'soon' in the date column"):
        read(with_dates("%F") + "soon;a\n")
    as_labels = read(with_dates("%Y-%m"), categorical=["when"])
    assert_same(read(with_dates("%Y-%m"), fitted=as_labels.info), as_labels)


def test_splits_by_time_and_by_group(read):
    data = read(with_dates("%d %b %Y", TIMES[::-1]), time="when")
    train, val, test = (split.inputs[:, 0] for split in data.splits.values())
    assert train.max() < val.min() and val.max() < test.min()
    data = read(CLEAN, group="mass", categorical=["town"])
    assert "mass" not in [column["name"] for column in data.info["columns"]]
    assert len(data.test) in (3, 4, 6) and len(data.val) in (3, 4, 6)


def test_free_text_codes_and_look_alikes(read):
    rows = [
        f"it was a {i % 60} of a day,{i},"
        f"{i % 5 if i % 4 else 'X' + str(i % 3)},New{chr(32 if i % 3 else 160)}York,{'ab'[i % 2]}"
        for i in range(80)
    ]
    data = read("\n".join(["note,No,code,town,kind", *rows]), ignore=[False])
    columns = {column["name"]: column.get("categories") for column in data.info["columns"]}
    assert len(columns["town"]) == 1 and len(columns["code"]) == 8 and "No" not in columns
    assert "day" in data.info["columns"][-1]["words"] and not data.questions


def test_many_columns_take_few_lines(read, caplog):
    caplog.set_level(logging.INFO)
    frame = pd.DataFrame(torch.rand(30, 200).numpy()).add_prefix("x").assign(kind=["a", "b"] * 15)
    read(frame.to_csv(index=False))
    assert len(caplog.text.splitlines()) == 3 and "200: x0, x1" in caplog.text


def test_a_constant_guess_and_answers_far_from_the_training_data(project):
    project.write("t.csv", "x,y\n" + "".join(f"{i % 10},{i % 10 * 2}\n" for i in range(200)))
    project.write("new.csv", "x\n12\n5000\n1e300\n")
    args = ["data=table", "data.path=t.csv", "data.target=y", "task=regress", "epochs=1"]
    summary = project.train(
        "run", *args, "data.keep=[x]", "optimizer.lr=1e-9", "best.metric=mae"
    ).out
    guess = float(re.search(r"test .*\(a constant guess: mae (\S+)", summary)[1])
    assert 4 < guess < 6
    result = project.run("predict.py", "run", "new.csv")
    assert "2 value(s) that lie far outside the training range of 0 to 9" in result.err
    assert "in row 3" in result.err and "nan" not in result.out
    assert result.out.splitlines()[-1].split()[:3] == ["4", "the", "model's"]
