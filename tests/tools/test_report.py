import json
import os
import re
import shutil

import pytest
from support.tools import needs_packages, needs_programs

import tensorir
from tensorir import Schedule, TensorIRError

# Were it not escaped, this would end the page's data and add an element.
NAME = "</script><b id='stray'>$title & <!--"
GATHER = f"""
@T.prim_func
def main(A: T.Buffer(("n",)), At: T.Buffer((64,), "int32"), B: T.Buffer((64,))):
    for i in range(64):
        with T.block("{NAME}"):
            v = T.axis.spatial(64, i)
            B[v] = A[At[v]]
"""
PLOTS = needs_packages("matplotlib")


@pytest.fixture
def sch():
    sch = Schedule(tensorir.IRModule({NAME: tensorir.parse(GATHER)["main"]}))
    _, inner = sch.split(sch.get_loops(NAME)[0], [None, 4])
    sch.unroll(inner)
    return sch


def steps_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])["steps"]


@pytest.fixture
def browser(tmp_path, monkeypatch):
    from selenium import webdriver

    monkeypatch.setenv("SE_OFFLINE", "true")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ["background-networking", "component-update", "gpu", "quic", "sync"]
    flags = ["headless", "no-first-run", "window-size=1200,800", *(f"disable-{x}" for x in quiet)]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path / 'profile'}"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@PLOTS
@needs_packages("selenium")
@needs_programs("chromium", "chromedriver", install="apt-get install chromium chromium-driver")
def test_the_page_in_a_browser(sch, browser, tmp_path):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.support.wait import WebDriverWait

    def find(selector):
        return browser.find_element("css selector", selector)

    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
        return browser.execute_script(script, selector)

    def wait_for(step):
        WebDriverWait(browser, 60, 0.02).until(lambda _: texts("#position") == [f"{step} of 2"])

    sch.report(tmp_path / "page.html", timing=True, sizes={"n": 5})
    browser.get((tmp_path / "page.html").as_uri())
    assert browser.title == f"Schedule of {NAME}" and "n = 5" in find("figcaption").text
    assert not find("#previous").is_enabled() and not find("#diff").is_displayed()
    assert [re.sub(r"[\d.]+ [mu]s$", ":", text) for text in texts("nav a")] == [
        "as written:",
        "split:",
        "unroll:",
    ]

    find("#next").click()
    wait_for(1)
    assert NAME in texts("#calls div")[0] and "sch.split(" in texts("#calls div")[1]
    assert texts("#diff .removed")[0].strip() == "for i in range(64):"
    assert texts("#diff .added")[0].strip() == "for i_0, i_1 in T.grid(16, 4):"
    assert texts("#program .added") == texts("#diff .added")

    ActionChains(browser).send_keys(Keys.ARROW_RIGHT, Keys.ARROW_RIGHT).perform()
    wait_for(2)
    assert "\n".join(texts("#program div")) == sch.mod.script()
    assert browser.current_url.endswith("#2") and find(".current").get_attribute("id") == "point-2"

    find("#point-0 use").click()
    wait_for(0)
    assert texts("#stray") == [] and browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_lookups_go_with_the_next_change_and_undone_steps_are_gone(sch, tmp_path):
    sch.undo()
    sch.report(path := tmp_path / "page.html")
    found = [(step["name"], len(step["calls"])) for step in steps_of(path)]
    assert found == [("as written", 0), ("split", 2)] and "<svg" not in path.read_text()


@PLOTS
def test_a_step_that_does_not_build_says_why(sch, tmp_path):
    sch.bind(sch.get_loops(NAME)[0], "threadIdx.x")
    sch.report(path := tmp_path / "page.html", timing=True)
    *timed, bound = steps_of(path)
    assert all("time" in step for step in timed) and "time" not in bound
    assert re.match("Not timed: .*threadIdx.x", bound["note"])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("nowhere/page.html", {}, "there is no folder"),
        ("", {}, "it is a folder"),
        ("page.html", {"sizes": {"n": 4}}, "Add timing=True"),
        pytest.param(
            "page.html", {"timing": True, "sizes": {"m": 4}}, 'size or .* "m"', marks=PLOTS
        ),
        pytest.param("page.html", {"timing": True, "target": "cuda"}, "GPU threads", marks=PLOTS),
    ],
)
def test_a_failure_leaves_the_old_page(sch, tmp_path, name, options, cause):
    (old := tmp_path / "page.html").write_text("old")
    with pytest.raises(TensorIRError, match=cause):
        sch.report(tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "old"
