"""The manual is held to the product."""

import re

from pg_test.support.paths import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def table(heading):
    """The first two columns of the table in this section of the reference."""
    section = REFERENCE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", section, re.MULTILINE))


def test_the_settings_and_their_defaults(empty_db):
    empty_db.execute("LOAD 'synapse_prune'")
    query = """SELECT substr(name, 15), coalesce(nullif(current_setting(name), ''), 'empty') FROM pg_settings
               WHERE name ~ '^synapse_prune\\.(?!test_)' AND short_desc <> ''"""
    assert table("Settings") == dict(empty_db.rows(query))


def test_the_tasks_and_their_defaults(empty_db):
    tasks = empty_db.rows("SELECT task, CASE status WHEN 'off' THEN 'off' ELSE 'on' END FROM prune_status")
    assert list(table("Tasks").items()) == [tuple(row) for row in tasks]


def test_every_call_and_view_is_listed_and_its_arguments_and_columns_are_explained(empty_db):
    objects = empty_db.rows("""
        SELECT proname::text, coalesce(proargnames, '{}') FROM pg_proc WHERE proname LIKE 'prune\\_%%'
        UNION ALL
        SELECT relname, ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid)
        FROM pg_class c WHERE relname LIKE 'prune\\_%%'""")
    for name, parts in objects:
        assert re.search(rf"\b{name}\b", REFERENCE), name
        pages = " ".join(text for page in PAGES if name in (text := page.read_text()))
        assert [part for part in parts if not re.search(rf"\b{part}\b", pages)] == [], name
    named = set(re.findall(r"(?<![\w.])prune_\w+", REFERENCE))
    assert named == {name for name, _ in objects}


def test_the_page_of_reasons_has_each_code_once_with_its_status():
    source = "".join(path.read_text() for path in ROOT.glob("src/outcome/reasons/*.rs"))
    codes = [(code, status.lower()) for status, code in re.findall(r"^    ([A-Z]\w+) (\w+)\(", source, re.MULTILINE)]
    rows = re.findall(r"^\| (`[^|]+) \| (\w+) \|", (ROOT / "docs/refusals.md").read_text(), re.MULTILINE)
    listed = [(code, status) for names, status in rows for code in re.findall(r"`(\w+)`", names)]
    assert len(codes) > 60 and sorted(listed) == sorted(codes)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], anchor
