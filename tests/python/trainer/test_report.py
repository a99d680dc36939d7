"""The HTML report of one or more runs."""

import html.parser
import json

import pytest

from rollmesh import InputError
from rollmesh.trainer.report.page import write_report


class Scripts(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.data = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][1].get("id") == "data":
            self.data += data


def test_the_report_is_self_contained_and_escapes_sampled_text(project):
    first, second = project.train("steps=2"), project.train("seed=1")
    attack = "</script><script>alert(1)</script><!--@script@"
    (first.path / "samples.jsonl").write_text(
        "".join(f"{json.dumps(s | {'completion': attack})}\n" for s in first.samples)
    )
    write_report([first.path, second.path], project.path / "both.html")
    page = Scripts((project.path / "both.html").read_text())
    assert [tag for tag, _ in page.tags].count("script") == 3
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    runs = json.loads(page.data)
    assert [run["steps"] for run in runs] == [2, 1]
    assert runs[0]["groups"]["2"][0]["samples"][0]["text"] == attack
    assert (second.path / "report.html").is_file()
    with pytest.raises(InputError, match="has no step"):
        write_report([project.path], project.path / "none.html")
