"""report.html: its content, its escaping of user data, and its rendering in a browser."""

import os
import shutil
import subprocess
from html.parser import HTMLParser
from typing import NamedTuple

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import sparkcf
from sparkcf.demo.shop import generate_shop
from sparkcf.evaluation.sample_lists import build_sample_lists
from sparkcf.report.pages import render_evaluation_page, render_model_page
from sparkcf.report.plotting import ACCENT_COLOR
from tests.helpers.logs import to_pandas

# User data that must be displayed literally.
HTML_TEXT = "<img src=x>&amp;"
MATHTEXT_AND_UNICODE = r"$\frac{1$ 收藏 مفضل"
SVG_CLOSING_TEXT = "</svg><script>"

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--dump-dom",
    "--window-size=1280,900",
)
BROWSER_TIMEOUT_SECONDS = 180
FIRST_PIXEL_ROW_BELOW_TABLE = 500


class ParsedPage(HTMLParser):
    """The tags and attributes of a page, and its text nodes outside and inside SVG charts."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.text = set()
        self.chart_text = set()
        self.is_in_chart = False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        if tag == "svg":
            self.is_in_chart = True

    def handle_endtag(self, tag):
        if tag == "svg":
            self.is_in_chart = False

    def handle_data(self, data):
        text_nodes = self.chart_text if self.is_in_chart else self.text
        text_nodes.add(data.strip())


class ShopPaths(NamedTuple):
    events: str
    items: str
    lists: str


@pytest.fixture(scope="module")
def shop(parquet):
    """A shop with special characters in its user ids, item names and behavior names."""
    event_table, item_table = generate_shop(200)
    events = event_table.to_pandas()
    events["behavior"] = events.behavior.replace({"view": MATHTEXT_AND_UNICODE, "cart": SVG_CLOSING_TEXT})
    events["user"] = HTML_TEXT + events.user.astype(str)
    items = item_table.to_pandas()
    items["name"] = HTML_TEXT + items.name
    lists = events[["user", "item"]].drop_duplicates("user").assign(rank=1)
    return ShopPaths(parquet(events), parquet(items), parquet(lists))


@pytest.fixture(scope="module")
def evaluation(shop):
    settings = {"evaluate.cutoff": "2024-05-01", "als.iterations": 3, "als.rank": 4}
    return sparkcf.evaluate(shop.events, "als", items=shop.items, lists={HTML_TEXT: shop.lists}, settings=settings)


@pytest.fixture(scope="module")
def report_path(evaluation, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("report") / "out"
    evaluation.save(output_directory)
    return output_directory / "report.html"


@pytest.fixture
def browser_path():
    for name in BROWSER_NAMES:
        if path := shutil.which(name):
            return path
    assert not os.environ.get("CI"), "CI must install chromium"
    pytest.skip("chromium is not on the PATH")


def render_in_browser(browser_path, page_path, screenshot_path):
    """Save a screenshot of `page_path` as `screenshot_path`, and return the browser's DOM."""
    profile_directory = screenshot_path.parent / "profile"
    command = [browser_path, *BROWSER_FLAGS, f"--user-data-dir={profile_directory}", f"--screenshot={screenshot_path}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append(page_path.as_uri())
    process = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=BROWSER_TIMEOUT_SECONDS, check=True
    )
    return ParsedPage(process.stdout)


def test_evaluation_page_is_self_contained_and_complete(evaluation, report_path):
    page = ParsedPage(report_path.read_text("utf-8"))

    links = [value for name, value in page.attributes if name in ("src", "href", "xlink:href")]
    assert all(link.startswith("#") for link in links)
    assert {"script", "link", "img", "image"}.isdisjoint(page.tags)
    assert {"RMSE", "NDCG new", "NDCG against fit time", "RMSE by user activity", "Sample lists"} <= page.text
    assert {"Item popularity", "Ratings", "Behaviors", "Behavior weights", "Convergence of als"} <= page.text
    assert {f"{estimates['ndcg']['value']:.4f}" for estimates in evaluation.metrics.values()} <= page.text
    assert evaluation.result.samples["als"][0].recommendations[0].item in page.text


def test_evaluation_page_in_browser_draws_charts_and_escapes_user_data(browser_path, evaluation, report_path, tmp_path):
    screenshot_path = tmp_path / "page.png"
    page = render_in_browser(browser_path, report_path, screenshot_path)

    assert {"script", "img"}.isdisjoint(page.tags)
    assert page.tags.count("svg") == page.tags.count("figure") >= 10
    assert {HTML_TEXT, MATHTEXT_AND_UNICODE, SVG_CLOSING_TEXT} <= page.chart_text
    sample = evaluation.result.samples["als"][0]
    item_name = sample.recommendations[0].item
    assert sample.user.startswith(HTML_TEXT)
    assert item_name.startswith(HTML_TEXT)
    assert {HTML_TEXT, sample.user, item_name} <= page.text
    # Below the table, only charts use the first algorithm's color.
    pixels = imread(screenshot_path)[FIRST_PIXEL_ROW_BELOW_TABLE:, :, :3]
    has_accent_color = np.abs(pixels - to_rgb(ACCENT_COLOR)).max(axis=2) < 0.02
    assert has_accent_color.sum() > 50


def test_evaluation_page_without_samples_has_no_user_ids(shop):
    evaluation = sparkcf.evaluate(shop.events, "popular", settings={"evaluate.samples": 0})
    assert "src=x" not in render_evaluation_page(evaluation.result)


def test_model_page_shows_diagnostics_of_nested_components(shop):
    model = sparkcf.train(shop.events, "popular", items=shop.items)
    diagnostics = {
        "contributions": {HTML_TEXT: 0.75, "age": 0.25},
        "mvfc": {
            "cluster_sizes": [5, 9],
            "view_weights": {MATHTEXT_AND_UNICODE: 0.7, "buy": 0.3},
            "summary": [SVG_CLOSING_TEXT],
            "curve": [3, 2],
            "curve_of": "objective",
        },
    }
    metadata = model.summary | {"training": diagnostics}
    samples = build_sample_lists(model.fitted_model, model.context, count=2)

    page = ParsedPage(render_model_page(HTML_TEXT, metadata, samples=samples, notes=["A gate passed."]))

    assert {f"{prefix} of popular › mvfc" for prefix in ("Clusters", "View weights", "Convergence")} <= page.text
    assert {"Feature importance of popular", "Objective.", HTML_TEXT, SVG_CLOSING_TEXT, "A gate passed."} <= page.text
    assert {"75%", "0.70", HTML_TEXT} <= page.chart_text
    assert "script" not in page.tags
    assert len(samples) == 2
    assert {sample.user for sample in samples} <= page.text


def test_sample_lists_match_recommend_output(shop):
    model = sparkcf.train(shop.events, "ials", settings={"ials.rank": 4, "ials.iterations": 2})
    lists = to_pandas(model.recommend(4, settings={"explain": True}))

    samples = build_sample_lists(model.fitted_model, model.context, count=3, top=4)

    assert len(samples) == 3
    for sample in samples:
        expected = lists[lists.user == sample.user]
        assert [recommendation.item for recommendation in sample.recommendations] == expected.item.tolist()
        assert [recommendation.because for recommendation in sample.recommendations] == expected.because.tolist()
