"""The manual's links lead somewhere, its lists are complete, and its `bps` commands parse."""

import re
import shlex

import pytest
from byteps_like._launcher import cli
from jobs import ROOT

README = ROOT / "README.md"
DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
ALL_FILES = [README, ROOT / "CHANGELOG.md", *PAGES]


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def bps_commands():
    """Yields the arguments of each `bps` command in a shell block."""
    for page in ALL_FILES:
        for block in re.findall(r"^```sh\n(.*?)^```$", page.read_text(), re.M | re.S):
            for arguments in re.findall(r"^(?:\w+=\S+ )*bps (.*)", block, re.M):
                yield page, shlex.split(arguments, comments=True)


def test_every_link_leads_somewhere():
    broken = []
    for page in ALL_FILES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((str(page.relative_to(ROOT)), file, anchor))
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {DOCS / page for page in re.findall(r"\]\(docs/([^)#]*\.md)", README.read_text())}
    behind_the_api_index = set(DOCS.glob("reference/api/*.md"))
    assert set(PAGES) - linked - behind_the_api_index == set()


def test_the_site_lists_every_page_once():
    listed = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.M)
    assert sorted(DOCS / page for page in listed) == PAGES


def test_every_example_is_listed():
    page = (DOCS / "guides/installing.md").read_text()
    files = [file for file in (ROOT / "example").glob("*/*.*") if file.name != "models.py"]
    assert [file for file in files if str(file.relative_to(ROOT / "example")) not in page] == []


def test_every_file_that_the_manual_names_exists():
    folders = "byteps_like|example|launcher|ps_core|tests|transports"
    named = {
        (page.name, path)
        for page in [README, *PAGES]
        for path in re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.*-]*[\w*]", page.read_text())
    }
    assert len(named) > 10
    assert {(page, path) for page, path in named if not any(ROOT.glob(path))} == set()


def test_every_bps_command_parses():
    commands = list(bps_commands())
    assert {arguments[0] for _, arguments in commands} == set(cli.COMMANDS)
    for page, arguments in commands:
        try:
            cli._parse(arguments)
        except SystemExit:
            pytest.fail(f"{page.relative_to(ROOT)}: bps {shlex.join(arguments)}")


@pytest.mark.parametrize(
    ("constant", "header"),
    [
        ("kProtocolVersion", "ps_core/control/channel.h"),
        ("kRecordingVersion", "ps_core/telemetry/records.h"),
    ],
)
def test_the_table_of_formats_has_the_cores_versions(constant, header):
    version = re.search(rf"{constant} = (\d+)", (ROOT / header).read_text())[1]
    assert (
        f"| {version} | `{constant}` in `{header}` |" in (DOCS / "internals/formats.md").read_text()
    )
