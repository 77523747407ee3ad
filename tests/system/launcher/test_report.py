"""The report of `bps timeline`, as a browser shows it."""

import json
import shutil
import sys
from pathlib import Path

from jobs import Process
from needs import need
from recorded_job import NAMES, record

BROWSE = """
import json, os, sys, tempfile
from selenium import webdriver
options = webdriver.ChromeOptions()
options.binary_location = sys.argv[2]
flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
for flag in [*flags.split(), f"user-data-dir={tempfile.mkdtemp(dir='.')}", "window-size=1000,1500"]:
    options.add_argument(f"--{flag}")
with webdriver.Chrome(options, webdriver.ChromeService(sys.argv[3])) as browser:
    browser.get(sys.argv[1])
    print(json.dumps(browser.execute_script(sys.argv[4]) | {"log": browser.get_log("browser")}))
"""
SEEN = """
const all = selector => [...document.querySelectorAll(selector)];
const drawn = selector => all(selector).filter(one => one.getBoundingClientRect().width > 1).length;
return {
  verdict: all("#verdict")[0].innerText,
  names: all("#tensors td:first-child").map(cell => cell.textContent),
  foreign: all("script, img").length + performance.getEntriesByType("resource").length,
  drawn: [drawn("#steps g"), drawn("#ranks svg"), drawn("#links polyline"), drawn("#tensors svg")],
  fits: document.documentElement.scrollWidth <= innerWidth,
};
"""


def test_the_report_in_a_browser(netlab, tmp_path):
    programs = [shutil.which("chromium"), shutil.which("chromedriver")]
    need(all(programs), "it needs Chromium and its driver")
    _, summary = record(tmp_path)
    command = [sys.executable, "-c", BROWSE, Path(summary["report"]).as_uri(), *programs, SEEN]
    quiet = {"SE_AVOID_STATS": "true", "SE_OFFLINE": "true"}
    with Process(command, quiet, netlab(1).prefix(0)) as browser:
        seen = json.loads(browser.succeed().splitlines()[-1])
    assert seen["verdict"] == summary["verdict"]
    assert set(seen["names"]) == {*NAMES[:2], "a\\x00\\x1b\\n\\u202eé"}
    assert seen["drawn"] == [len(summary["steps"]), 3, 4, 3] and len(summary["steps"]) >= 6
    assert (seen["foreign"], seen["log"], seen["fits"]) == (0, [], True)
