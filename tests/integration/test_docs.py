"""The manual's examples run, its generated pages are current, and the links and settings that it names exist."""

import inspect
import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pandas as pd
import pyarrow.parquet as pq
import pytest

import sparkcf
from sparkcf.cli.arguments import OPTIONS
from sparkcf.config_loader import SECTIONS, get_section_fields
from sparkcf.demo.shop import generate_shop
from sparkcf.models.registry import ALGORITHM_MODULES, ALGORITHM_NAMES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
CUSTOMER_COUNT = 150

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    """The `out` of a working directory in which `make demo` has written a small shop."""
    (tmp_path / "out/demo").mkdir(parents=True)
    for name, table in zip(("events", "items"), generate_shop(CUSTOMER_COUNT), strict=True):
        pq.write_table(table, tmp_path / f"out/demo/{name}.parquet")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"


def run_examples(page, output_directory, cli):
    """Run the Python blocks and `sparkcf` commands of `page` in order, and check that its make targets exist."""
    namespace = {}
    for language, code in CODE_BLOCK.findall((ROOT / page).read_text("utf-8")):
        # The shared JVM keeps the working directory that it started in.
        code = code.replace("out/", f"{output_directory}/")
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "make":
                assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
            else:
                assert program == "sparkcf"
                result = cli(*arguments)
                assert result.code == 0, result.err


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def is_valid_link(link, page):
    """Return whether the file of `link`, relative to `page`, exists and has the heading of its anchor."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists() or not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.*)", read_prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_setting(key):
    section, name, *_ = key.split(".") if "." in key else ("", key)
    if name == "path":
        return section in OPTIONS
    return section in (*SECTIONS, *ALGORITHM_NAMES) and name in get_section_fields(section)


def test_readme_examples_run(output_directory, cli):
    run_examples("README.md", output_directory, cli)
    lists = pd.read_parquet(output_directory / "lists")
    assert len(lists) == 10 * CUSTOMER_COUNT
    assert lists.because.notna().any()
    assert pd.read_parquet(output_directory / "similar")["rank"].max() == 5
    assert (output_directory / "evaluation/report.html").exists()


def test_mllib_migration_examples_run(output_directory, cli):
    run_examples("docs/mllib.md", output_directory, cli)
    metrics = json.loads((output_directory / "switch/metrics.json").read_text())
    expected_gain = metrics["ials"]["ndcg"]["value"] - metrics["mllib"]["ndcg"]["value"]
    assert metrics["mllib"]["ndcg"]["value"] > 0
    assert metrics["ials"]["ndcg_minus_mllib"]["value"] == pytest.approx(expected_gain, abs=1e-5)


def test_example_algorithm_trains_saves_and_recommends(monkeypatch, parquet, tmp_path):
    ((_, code),) = CODE_BLOCK.findall((ROOT / "docs/architecture.md").read_text("utf-8"))
    module = ModuleType("sparkcf.models.cooccurrence")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(ALGORITHM_MODULES, "cooccurrence", "cooccurrence")
    exec(code, vars(module))
    # Two users have both a and b, and three have only the more popular c.
    events = parquet({"user": [1, 1, 2, 2, 3, 4, 5, 6], "item": list("ababccca")})
    sparkcf.train(events, "cooccurrence").save(tmp_path / "model")
    lists = sparkcf.load(tmp_path / "model").recommend(1).toArrow().to_pandas().set_index("user")
    assert lists.loc[6, ["item", "score", "source"]].tolist() == ["b", 2, "model"]


@pytest.mark.parametrize("script", ["docs/make_settings.py", "docs/make_api.py"])
def test_generated_page_is_current(script):
    generator = runpy.run_path(str(ROOT / script))
    assert generator["PAGE_PATH"].read_text("utf-8") == generator["render_page"](), f"run: python {script}"


def test_api_page_has_every_public_name_and_parameter():
    sections = (ROOT / "docs/api.md").read_text("utf-8").split("\n#")
    section_by_name = {section.split()[1]: section for section in sections[1:]}
    for name in sparkcf.__all__:
        assert f"sparkcf.{name}" in section_by_name
    for name, section in section_by_name.items():
        owner, _, attribute = name.partition(".")
        member = getattr(getattr(sparkcf, owner, sparkcf), attribute)
        if inspect.isfunction(member):
            expected = [parameter for parameter in inspect.getfullargspec(member).annotations if parameter != "return"]
            assert re.findall(r"^- `(\w+)`:", section, re.MULTILINE) == expected, name


def test_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_algorithms_page_names_every_algorithm():
    text = (ROOT / "docs/algorithms.md").read_text("utf-8")
    assert [name for name in ALGORITHM_NAMES if f"`{name}`" not in text] == []


@parametrize_pages
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(link, page)] == []


@parametrize_pages
def test_named_source_files_exist(page):
    paths = re.findall(r"`([\w/]+/\w+\.py)`", read_prose(page))
    paths = [path for path in paths if not path.startswith("TOOLS/") and "cooccurrence" not in path]
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "sparkcf" / path).exists())] == []


@parametrize_pages
def test_named_settings_exist(page):
    text = page.read_text("utf-8")
    section_pattern = "|".join(filter(None, [*SECTIONS, *ALGORITHM_NAMES]))
    keys = re.findall(r"--set[ =]['\"]?([a-z][\w.]*)=", text)
    keys += re.findall(rf"[`\"]((?:{section_pattern})\.[\w.]+)", text)
    file_suffixes = (".py", ".md", ".toml", ".json", ".jsonl", ".csv", ".parquet", ".gz")
    keys = [key for key in keys if not key.endswith(file_suffixes) and key != "cooccurrence.min_count"]
    assert [key for key in keys if not is_setting(key)] == []
