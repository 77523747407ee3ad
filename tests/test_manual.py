import re

from jobs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\| \[.*\]\(docs/(.*\.md)\)", PAGES[0].read_text())
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_every_example_is_listed():
    page = (ROOT / "docs/installing.md").read_text()
    files = [file for file in (ROOT / "example").glob("*/*.*") if file.name != "models.py"]
    assert [file for file in files if str(file.relative_to(ROOT / "example")) not in page] == []
