"""Finds the statements in the sentences that the extension can say."""

import re

from pg_test.support.paths import ROOT

VALUE = "…"  # in a statement, stands for whatever is filled in
STATEMENT = re.compile(
    r"\b(?:ALTER|ANALYZE|BEGIN|CALL|CHECKPOINT|CLUSTER|COMMIT|CREATE|DELETE|DO|DROP|GRANT|INSERT|LOAD|REASSIGN|REINDEX"
    r"|RESET|REVOKE|ROLLBACK|SELECT|SET|SHOW|TRUNCATE|UPDATE|VACUUM)\b"
)
RUST_TOKEN = re.compile(r"""//[^\n]*|'(?:\\.|[^'\\])'|r\#"(?s:.*?)"\#|"((?:\\(?s:.)|[^"\\])*)\"""")


def sentences() -> list[str]:
    """The texts of the source that end as a sentence does, and so are no SQL of our own."""
    texts = []
    for path in sorted(ROOT.glob("src/**/*.rs")):
        texts += RUST_TOKEN.findall(path.read_text().split("#[cfg(test)]\nmod tests {")[0])
    for path in sorted(ROOT.glob("sql/install/*.sql")):
        texts += re.findall(r"(?:HINT|DETAIL) = '((?:''|[^'])*)'", path.read_text())
    texts = [re.sub(r"\\\n\s*", "", text) for text in texts]
    return [re.sub(r"\{+[\w, ]*\}+|\$[a-z]+", VALUE, text) for text in texts if text.rstrip().endswith((".", ";"))]


def find(statement: str, said: str) -> str | None:
    """The statement with its values, as it stands in what the extension has said."""
    pattern = ".+?".join(map(re.escape, statement.split(VALUE)))
    end = r"(?=[.;]?(?:\s|$)(?<!, )|, [a-z]+ )" if statement.endswith(VALUE) else ""
    found = re.search(pattern + end, " ".join(said.split()))
    return found[0] if found else None
