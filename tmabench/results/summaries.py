"""A judgement as Markdown, for a job's summary, and as JUnit XML. Users' text stays text in both."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from tmabench.results.verdicts import VERDICTS, Event, Finding, Judgement

_QUIET = ("ok", "too-few-runs", "noisy")
_MOST_ROWS = 200  # Of a Markdown table. GitHub drops a summary of over 1 MiB.


def headline(judgement: Judgement) -> str:
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in judgement.counts.items())
    return f"{len(judgement.findings):,} case{'s' * (len(judgement.findings) != 1)}: {counts}"


def split_findings(judgement: Judgement) -> tuple[list[Finding], list[Finding]]:
    """Those worth a look, the worst first, and the rest. An event speaks for the cases that slowed with it."""
    ranked = sorted(judgement.findings, key=lambda f: (VERDICTS.index(f.verdict), not f.new, -abs(f.change or 0)))
    slow = {event.gpu for event in judgement.events}
    quiet = [f.verdict in _QUIET or (f.with_machine and f.gpu in slow) for f in ranked]
    return [f for f, q in zip(ranked, quiet, strict=True) if not q], [
        f for f, q in zip(ranked, quiet, strict=True) if q
    ]


def columns(judgement: Judgement, findings: Sequence[Finding]) -> list[list[str]]:
    """A header and a row for each finding, less the columns that would be empty."""
    several = len({finding.gpu for finding in judgement.findings}) > 1
    rows = [["verdict", "case", "GPU", "change", "control", "detectable", "since run", "notes"]]
    for f in findings:
        verdict = f"{f.verdict} (new)" if f.new and f.verdict == "slower" else f.verdict
        figures = [_percent(f.change, "+"), _percent(f.control_change, "+"), _percent(f.detectable, "")]
        since = "" if f.since_run is None else str(f.since_run)
        rows.append([verdict, f.case, (f.gpu or "") * several, *figures, since, _notes(f)])
    used = [place for place in range(len(rows[0])) if any(row[place] for row in rows[1:])]
    return [[row[place] for place in used] for row in rows]


def markdown(judgement: Judgement, title: str, outcome: str) -> str:
    flagged, rest = split_findings(judgement)
    lines = [f"## {_plain(title)}: {outcome}", "", f"{headline(judgement)}.", ""]
    for text in [*(event.text for event in judgement.events), *judgement.gaps, *judgement.notes]:
        lines += [f"> {_plain(text)}", ""]
    lines += _markdown_table(judgement, flagged)
    if rest:
        lines += [f"<details><summary>{len(rest):,} other cases</summary>", ""]
        lines += [*_markdown_table(judgement, rest), "</details>", ""]
    return "\n".join(lines)


def junit(judgement: Judgement, title: str, failing: Sequence[Finding | Event]) -> str:
    """What fails the job is a failure, and what couldn't be called sound is skipped."""
    suite = ElementTree.Element("testsuite", name=title)
    failed = set(failing)

    def add(name: str, gpu: str | None, outcome: str, kind: str, text: str) -> None:
        test = ElementTree.SubElement(suite, "testcase", classname=gpu or "tmabench", name=name)
        ElementTree.SubElement(test, outcome, {} if outcome == "system-out" else {"message": kind}).text = text

    for gap in judgement.gaps:
        add("the history", None, "failure", gap, gap)
    for event in judgement.events:
        add("the machine", event.gpu, "failure" if event in failed else "skipped", event.text, event.text)
    for f in judgement.findings:
        outcome = "failure" if f in failed else "system-out" if f.verdict in ("ok", "faster") else "skipped"
        verdict = f"{f.verdict} {_percent(f.change, '+')}".strip()
        since = "" if f.since_run is None else f" since run {f.since_run}"
        add(f.case, f.gpu, outcome, verdict, f"{verdict}{since}. {_notes(f)}".strip())
    for name, path in ("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error"), ("skipped", "*/skipped"):
        suite.set(name, str(len(suite.findall(path))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    text = '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)  # XML can't hold these.


def _notes(finding: Finding) -> str:
    changed = f"changed: {', '.join(finding.changed)}" if finding.changed else ""
    return "; ".join(filter(None, [finding.reason, changed]))


def _percent(share: float | None, sign: str) -> str:
    return "" if share is None else f"{share:{sign}z.1%}"


def _markdown_table(judgement: Judgement, findings: Sequence[Finding]) -> list[str]:
    if not findings:
        return []
    header, *rows = ([_plain(cell) for cell in row] for row in columns(judgement, findings[:_MOST_ROWS]))
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return [*lines, "", *([f"And {len(findings) - _MOST_ROWS:,} more.", ""] if findings[_MOST_ROWS:] else [])]


def _plain(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~$#@]", r"\\\g<0>", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
