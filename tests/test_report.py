"""The report's page in a real browser, used as a reader uses it: key by key, and click by click."""

import json
import math
import os
import shlex
import shutil
import signal
import time
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from PIL import Image
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.common.keys import Keys

from helpers import assert_same_run, need, record

NAME = "<img src=x onerror=alert(1)></script><b>$x^$ %{y}"
CRASH = 'scheduler.step() or run.step > 1 and {}["labels"]'
RATES = {"slow": "0.0001", "fair": "0.001", "fast": "0.01"}
FILTERS = """
    val>=90 | val>90 | score>90 | acc1<=82 | name!=default | name=def* | name=?efault | name=[d]*
    model=cnn | model=mlp | seed=0 | seed!=0 | seed=0 optimizer.lr=1e-3 | optimizer.lr<.01
    tag=paper | tag!=paper | tag=p* | 'note=worth a*' | note="worth a look" | 'seed >= 1'
    started>2001-01-01 | started=2001-02 | started<=2001-02-03 | 'started>2001-02-03 04:04'
    started=2001* | started>soon | status=failed | status>g | inexact=true | test=null | seed=
    clip_norm!=null | clip_norm<1 | name<null | model.hidden=[256,128] | deterministic=true
    verdict=different | val>high | lr=1 | sed=0 | zzzz=1 | constructor=1 | =3 | a!b=1 | name=(+
    --lr=0.01 | optimizer.lr=0.01 | --clip-norm=null
"""


def copy_run(seed, name, rate="0.003", number=0, score=80.0, height=1.0, steps=200, **fields):
    """A run that was never trained: the one real run's folder, with other settings and rows."""
    folder = seed.parent / "outputs" / name
    shutil.copytree(seed, folder, ignore=shutil.ignore_patterns("checkpoints"))
    config = (seed / "config.yaml").read_text().replace("lr: 0.003", f"lr: {rate}")
    config = config.replace("name: default", f"name: {json.dumps(fields.pop('title', 'default'))}")
    (folder / "config.yaml").write_text(config.replace("\nseed: 0", f"\nseed: {number}"))
    data = record(seed) | {"step": steps, "total_steps": 200, "metrics": {"val": {"acc1": score}}}
    data["attempts"][0] |= fields.pop("attempt", {})
    (folder / "run.json").write_text(json.dumps(data | fields))
    metric = fields.get("best", {}).get("metric")
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(2, steps + 1, 2):
            loss = height * (2 + math.sin(step + number) / 9) / step ** (score / 250)
            scores = {metric: loss} if metric else {"loss": loss, "acc1": score - 50 / step}
            for split in ["train", "val"][: 1 + (step % 20 == 0)]:
                print(json.dumps({"step": step, "split": split} | scores), file=file)
    return folder


@pytest.fixture(scope="module")
def book(new_project):
    """A sweep of three rates by two seeds, and one run of each other kind."""
    project = new_project()
    project.train("seed", "max_steps=2")
    seed = project / "seed"
    for place, (name, rate) in enumerate(RATES.items()):
        for number in (0, 1):
            copy_run(seed, f"sweep/{name}{number}", rate, number, 70 + 10 * place + 2 * number)
    grid = {"optimizer.lr": [*RATES.values()], "seed": ["0", "1"]}
    project.write(
        "outputs/sweep/sweep.json", json.dumps({"format": 1, "attempts": [{"grid": grid}]})
    )
    problem = "training diverged: the loss is non-finite at step 41."
    copy_run(seed, "wild", "9.0", height=1e29, steps=50, status="failed", error=problem)
    copy_run(seed, "stopped", "0.02", steps=60, status="interrupted")
    project.write("outputs/stopped/train.log", "stopped by SIGTERM at step 60. To continue:")
    fork = copy_run(seed, "fork", "0.005", score=95.0, loops=[0, 160], findings=["count"])
    data = record(fork)
    branch = {"parent": "outputs/sweep/fast0", "changed": {"optimizer.lr": [0.01, 0.005]}}
    data["attempts"].append(data["attempts"][0] | {"start_step": 100, "fork": branch})
    data["attempts"][1]["inexact"] = ["the scheduler was not saved"]
    (fork / "run.json").write_text(json.dumps(data))
    other = {"best": {"metric": "rmse", "mode": "min"}, "metrics": {"val": {"rmse": 3.5}}}
    other["caveats"] = ["<b>2 of the 9 test examples are also trained on."]
    copy_run(seed, "odd", title=NAME, attempt={"time": "2001-02-03T04:05:06+00:00"}, **other)
    said = {"tags": ["paper"], "notes": ["worth a look"], "verdicts": [{"verdict": "different"}]}
    project.write("outputs/odd/notes.json", json.dumps(said))
    for step in range(1, 21):
        project.write(f"outputs/odd/media/sample_{step:08d}.txt", f"<i>text {step}")
    project.write("outputs/torn/run.json", '{"format": 1, "sta')
    project.patch("scheduler.step()", CRASH)
    project.train("outputs/crash", "max_steps=2", "optimizer.lr=0.03", status=1)
    project.runs("report")
    return project


class Page:
    def __init__(self, driver, downloads):
        self.driver, self.downloads = driver, downloads

    def ask(self, script, *arguments):
        """Through the page's own eval, since Firefox hides its variables from the driver."""
        call = "return window.eval(`(function () {${arguments[0]}})`)(...[...arguments].slice(1))"
        return self.driver.execute_script(call, script, *arguments)

    def open(self, file, address=""):
        """If that file is open already, only the address changes, which is much quicker."""
        self.driver.get(f"{file.as_uri()}#{address}")
        is_drawn = """return location.href.startsWith(arguments[0])
            && document.readyState === "complete"
            && `${state}` === `${new URLSearchParams(arguments[1])}`"""

        def has_arrived():  # Firefox does not wait for an address with a # in it
            with suppress(WebDriverException):
                return self.ask(is_drawn, file.as_uri(), address)

        self.until(has_arrived)
        return self

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)"
        return self.ask(script, selector)

    def click(self, selector):
        element = self.find(selector)
        self.ask("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.find("body").text
            time.sleep(0.05)

    def type(self, text):
        box = self.find("#filter")
        box.send_keys(Keys.CONTROL, "a")
        for key in text:
            box.send_keys(key)
        address = "return new URLSearchParams(location.hash.slice(1)).get('filter')"
        self.until(lambda: self.ask(address) == text)

    def name_of(self, folder):
        return self.ask("return data.runs.find(r => r.path.endsWith(arguments[0])).id", folder)

    def tick(self, folder):
        self.click(f'[id="tick {self.name_of(folder)}"]')

    def plot(self, part, section="curves"):
        return self.ask(f"return document.querySelector('#{section} .plot').{part}")


def chromium(downloads):
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")  # with both paths, nothing is downloaded
    flags = "--headless --disable-gpu --disable-quic --disable-component-update"
    for flag in [*flags.split(), *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def firefox(downloads):
    need("firefox-esr", "geckodriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr")
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    options.set_preference("browser.download.viewableInternally.enabledTypes", "")
    return webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver")))


@pytest.fixture(scope="module", params=[chromium, firefox])
def browser(request, tmp_path_factory):
    downloads = tmp_path_factory.mktemp("downloads")
    with request.param(downloads) as driver:
        driver.set_window_size(1300, 900)
        yield Page(driver, downloads)


@pytest.fixture
def page(browser, book):
    browser.open(book / "outputs/report.html")
    browser.ask("errors = []; onerror = message => errors.push(message)")
    yield browser
    assert browser.ask("return window.errors ?? []") == []


ANSWERS = """
import json, shlex, sys
from utils.base.errors import UserError
from utils.commands.listing import select

def answer(text):
    try:
        return sorted(run.path.partition("outputs/")[2] for run in select([], shlex.split(text)))
    except UserError as error:
        return str(error).replace("'score>95'", "score>95")

print(json.dumps({text: answer(text) for text in sys.argv[1:]}))
"""


def test_the_filter_answers_as_the_command_line_does(page, book):
    texts = [text.strip() for line in FILTERS.strip().splitlines() for text in line.split("|")]
    expected = json.loads(book.run(book.write("answers.py", ANSWERS), *texts).out)
    script = """try {
        return matching(data.runs, arguments[0]).map(run => run.path.slice(8)).sort();
    } catch (error) { return error.message }"""
    assert {text: page.ask(script, text) for text in texts} == expected
    assert expected["val>90"] == ["fork", "sweep/fast1"]


def test_the_whole_page_follows_the_filter(page):
    page.type("sweep")
    assert page.texts("#legend li") == [
        f"optimizer.lr={rate} (mean of 2)" for rate in reversed(RATES.values())
    ]
    assert page.texts("#count") == ["6 of 12 runs"] and len(page.texts("#details > *")) == 6
    assert not page.find("#attention").is_displayed()
    page.type("sweep seed=0 val<90")
    assert page.texts("#legend li") == ["optimizer.lr=0.001", "optimizer.lr=0.0001"]
    assert "chosen: optimizer.lr=0.001, with val acc1 80 (n=1)" in page.find("#verdicts").text
    page.type("sed=0")
    assert page.texts("#message") == ["no run has 'sed' (did you mean seed?)"]
    assert page.texts("#runs .run, #legend li, .plot, #verdicts p, #details > *") == []
    page.type('"A LOOK"')  # this run has no loss
    assert page.plot("layout.yaxis.title.text") == "train rmse"


def test_ticks_metric_and_zoom_survive_a_reload(page):
    page.type("sweep")
    page.find("#metric").send_keys("acc1")
    page.click("#curves [data-title='Zoom in']")
    page.until(lambda: "x=" in page.driver.current_url)
    low, high = zoom = page.plot("layout.xaxis.range")
    assert 40 < low < 60 and 140 < high < 160
    page.tick("fast0")
    page.tick("fast1")
    for is_reloaded in (False, True):
        if is_reloaded:
            page.driver.refresh()
        assert sorted(page.texts("#legend li")) == ["seed=0", "seed=1"]
        assert page.texts("#difference tbody th") == ["seed", "val score"]
        assert page.plot("layout.xaxis.range") == pytest.approx(zoom)
        assert page.plot("layout.yaxis.title.text") == "train acc1"
        assert page.find("#filter").get_property("value") == "sweep"
    page.click("#unzoom")
    assert page.plot("layout.xaxis.range")[1] >= 200
    page.click("#tick-none")
    page.click("[data-sort=val]")
    assert page.texts("#runs .group .label")[0] == "optimizer.lr=0.0001"
    assert page.texts("#runs .group td:nth-child(6)")[0] == "71 ± 13"


def test_failures_come_first_with_their_cause_and_the_next_command(page, book):
    line = (book / "train.py").read_text().partition(CRASH)[0].count("\n") + 1
    assert page.ask("return byId('runs').getBoundingClientRect().top") < 400
    for name in ("crash", "wild", "stopped"):
        page.click(f'[id="trouble {page.name_of(name)}"]')
    text = page.find("#attention").text
    assert "KeyError: 'labels'" in text and f"train.py, line {line}: {CRASH}" in text
    assert "ended, at step 50" in text and "stopped by SIGTERM at step 60" in text
    assert "41 of 200" in page.texts("#runs .step")
    page.type("crash")
    page.click("#attention [data-copy]")
    page.until(lambda: page.texts("#attention [data-copy]") == ["Copied"])
    page.find("#filter").send_keys(Keys.CONTROL, "a", "v")
    pasted = shlex.split(page.find("#filter").get_property("value"))
    assert pasted[1:] == ["runs.py", "resume", "outputs/crash", "--current-code"]


def test_sound_curves_set_the_range_and_a_fork_leaves_its_parent_in_sight(page):
    assert page.plot("layout.yaxis.range")[1] < 3
    assert "Off the scale: optimizer.lr=9.0." in page.find("#remarks").text
    page.tick("fork")
    page.tick("fast0")
    assert page.plot("data.map(trace => trace.x[0])") == [100, 2]
    marks = page.plot("layout.shapes.map(shape => [shape.label.text, shape.x0])")
    assert marks == [["new loop", 160], ["fork", 100]]
    page.click(f"#runs [data-open={page.name_of('fork')}]")
    opened = page.find("details[open]").text
    assert "finished, inexact" in opened and "the scheduler was not saved" in opened
    assert "A resume would lose\ncount" in opened
    page.click("details[open] a")
    assert len(page.texts("details[open]")) == 2


def test_only_comparable_scores_are_ranked_or_plotted_together(page, book, tmp_path):
    assert len(page.texts("#runs .contest")) == 3 and len(page.texts("#scatter .plot")) == 1
    assert page.plot("data[1].x", "scatter") == [0.01, 0.001, 0.0001]
    assert "Forks are left out" in page.find("#scatter").text
    book.runs("report", "outputs/sweep", "--filter", "seed=0", "-o", tmp_path / "part.html")
    text = page.open(tmp_path / "part.html").find("body").text
    assert "Winner" in text and not any(word in text for word in ("missing", "not started", "±"))
    assert "±" not in "".join(page.plot("data[1].text", "scatter"))
    book.runs("report", "outputs/sweep/slow0", "outputs/wild", "-o", tmp_path / "lone.html")
    assert "Winner: outputs/sweep/slow0" in page.open(tmp_path / "lone.html").find("body").text


def test_a_users_text_stays_text(page, book):
    page.open(book / "outputs/report.html", f"filter=tag=paper&open={page.name_of('odd')}")
    opened = page.find("details[open]").text
    assert f"name={NAME}" in opened and "<i>text 20" in opened and "(7 of the 20 in" in opened
    assert all(word in page.find("#runs").text for word in ("paper", "a look", "not reproduced"))
    assert page.texts("img[src=x], i") == []
    page.click("#curves [data-save=svg]")
    assert f"{NAME}: train rmse" in texts_of_figure(page, "*rmse.svg")


def downloaded(page, pattern):
    page.until(lambda: any(file.stat().st_size for file in page.downloads.glob(pattern)))
    return next(page.downloads.glob(pattern))


def texts_of_figure(page, pattern):
    figure = ElementTree.parse(downloaded(page, pattern))
    return ["".join(text.itertext()) for text in figure.findall(".//{*}text")]


def test_a_saved_figure_has_a_title_and_a_legend(page):
    page.type("sweep")
    page.click("#curves [data-save=svg]")
    texts = texts_of_figure(page, "default_train_loss.svg")
    assert {"default: train loss", "optimizer.lr=0.01 (mean of 2)", "step"} <= {*texts}
    page.click("#curves [data-save=png]")
    assert Image.open(downloaded(page, "default_train_loss.png")).size == (2880, 1620)


@pytest.mark.parametrize("browser", [chromium], indirect=True)  # which alone can act as one
def test_it_reads_on_a_phone(page, book):
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        page.open(book / "outputs/report.html", f"open={page.name_of('crash')}")
        page.driver.refresh()
        assert page.ask("return document.documentElement.scrollWidth") == 390
        assert page.ask("return byId('runs').offsetWidth") < 390
        assert page.plot("layout.dragmode") is False
    finally:
        page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_watched_page_follows_the_runs_and_keeps_the_readers_place(page, book):
    elsewhere = {"host": "another node"}  # so that a fresh lock file is enough of a sign of life
    shutil.rmtree(book / "live", ignore_errors=True)
    (book / "live").mkdir()
    watcher = book.start("runs.py", "report", "live", "--watch", "-o", "live.html")
    watcher.until(lambda: "It follows" in watcher.text)
    assert page.open(book / "live.html").texts("#message") == ["There are no runs yet."]
    live = copy_run(book / "seed", "../new", steps=100, status="running", attempt=elsewhere)
    (live / ".lock").touch()
    live = live.rename(book / "live/run")
    page.until(lambda: page.texts("#count") == ["1 of 1 runs"])
    page.type("live")
    page.click("#details summary")
    page.ask("byId('filter').focus(); scrollTo(0, 400)")
    progress = {"step": 102, "loss": 0.5, "seconds_left": 75}
    (live / ".progress").write_text(json.dumps(progress))
    with (live / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 102, "split": "train", "loss": 0.5}), file=file)
    page.until(lambda: page.plot("data[0].x.at(-1)") == 102)
    # The watcher may have read the progress before it was written, and the row after.
    page.until(lambda: "running, loss 0.5, 0:01:15 left 102 of 200" in page.find("#runs").text)
    assert page.ask("return [scrollY, document.activeElement.id]") == [400, "filter"]
    assert len(page.texts("details[open]")) == 1 and page.texts("#following") == ["following live"]
    watcher.signal_group(signal.SIGHUP).wait()
    page.until(lambda: "not following" in page.find("#following").text)
    assert not (book / "live.html.js").exists()
    if page.driver.name != "firefox":  # which does not come back to the same pixel
        page.driver.refresh()
        page.until(lambda: page.ask("return scrollY") == 400)


def test_words_find_runs_and_back_undoes_a_change(page):
    page.type("failed")
    assert page.texts("#count") == ["2 of 12 runs"]
    page.type("sweep --lr=0.001")
    assert page.texts("#count") == ["2 of 12 runs"]
    page.type("sweep")
    colour = "data.findLast(trace => trace.name?.includes('0.0001')).line.color"
    before = page.plot(colour)
    page.click(f"[id^='tick '][data-tick*='{page.name_of('slow0')}'][data-tick*=',']")
    page.click(f"[id^='tick '][data-tick*='{page.name_of('fair0')}'][data-tick*=',']")
    assert page.plot(colour) == before and "4 ticked" in page.texts("#count")[0]
    page.driver.back()
    page.until(lambda: "2 ticked" in page.texts("#count")[0])


def test_sorting_moves_every_row_and_a_stale_zoom_is_dropped(page, book):
    page.open(book / "outputs/report.html", "filter=sweep&sort=val&x=5000~6000")
    scores = page.texts("#runs .repeat td:nth-child(6)")
    assert scores == ["70", "72", "80", "82", "90", "92"]
    assert page.plot("layout.xaxis.range")[1] < 300


def test_what_a_script_printed_is_drawn_and_ranked(page, project):
    lines = "for n in 3, 6, 9: print(f'epoch {n} val error {float(sys.argv[2]) / n:.2f}')"
    project.write("main.py", f"import sys\n{lines}\nopen('notes.txt', 'w').close()")
    project.runs("start", "-m", "main.py", "--size", "9,18")
    project.runs("report")
    page.open(project / "outputs/report.html").click("#details summary")
    assert page.plot("data.map(trace => [trace.x, trace.y])")[0] == [[3, 6, 9], [3, 1.5, 1]]
    assert page.plot("layout.xaxis.title.text") == "epoch"
    assert "report --by SCORE" in page.find("#verdicts").text
    opened = page.find("details[open]").text
    assert "| epoch 9 val error 1.00" in opened and "files/notes.txt (0 kB)" in opened
    project.runs("report", "--by", "val error", "-o", "ranked.html")
    verdict = page.open(project / "ranked.html").find("#verdicts").text
    assert "last val_error 1  args.size=9" in " ".join(page.texts("#verdicts p")), verdict


def test_the_language_model_writes_samples_that_change_nothing(project):
    project.write("text.txt", "the quick brown fox\n" * 99)
    args = ["experiment=shakespeare", "data.path=text.txt", "max_steps=4", "eval_every=2"]
    args += ["model.layers=1", "model.width=16", "model.dropout=0.1", "data.context=8"]
    project.train("with", *args)
    samples = sorted((project / "with/media").iterdir())
    assert [file.name for file in samples] == ["sample_00000002.txt", "sample_00000004.txt"]
    assert len(samples[0].read_text()) == 100
    project.edit("tasks/language.py", "def preview(", "def unused(")
    project.train("without", *args)
    assert_same_run(project / "with", project / "without")


def test_a_stored_runs_caveat_is_still_shown(page):
    assert sum("1 caveat" in row for row in page.texts("#runs tr")) == 1
