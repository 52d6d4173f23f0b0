"""The report as HTML. It is built as a tree, so names and prompts can only ever be text."""

import itertools
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, tostring

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin: 2.2rem 0 0; } h3 { margin: 1.6rem 0 0; } p { margin: .3rem 0 .7rem; }
small, p, .interval { color: color-mix(in srgb, currentColor 65%, transparent); }
.scroll { overflow-x: auto; margin-bottom: 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th { white-space: normal; overflow-wrap: normal; vertical-align: bottom; }
th, td { padding: .35rem 1.1rem .35rem 0; text-align: left; border-bottom: 1px solid #8884; }
.interval { font-size: 85%; font-weight: 400; } .total { font-weight: 600; }
.videos { display: grid; grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr)); gap: 1rem; }
figure { margin: 0; } figcaption small { display: block; }
video { width: 100%; aspect-ratio: var(--aspect); border-radius: 6px; background: #8882; }
"""
# Browsers limit how many videos may load at once, so only those on screen do.
_SCRIPT = """
const watcher = new IntersectionObserver(entries => entries.forEach(({target, isIntersecting}) =>
  isIntersecting ? target.play().catch(() => {}) : target.pause()));
document.querySelectorAll("video").forEach(video => watcher.observe(video));
"""
_LEGEND = (
    "Scores run from 0 to 1; the camera's chance level is 0.5. Brackets are 95% intervals from "
    "resampling sources. Undefined scores are counted and left out of the means. No action is the "
    "same score for the video made without the action."
)


def _tag(name: str, /, *children: Element | str, **attributes: str) -> Element:
    element = Element(name, {key.rstrip("_"): value for key, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def render_page(report: dict[str, Any]) -> str:
    video, families, other = report["format"], report["families"], report["compared_with"]
    title = f"{report['name']} against {other}" if other else report["name"]
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", title),
        _tag("style", _STYLE),
    )
    body = _tag(
        "body",
        _tag("h1", f"Action following: {title}"),
        _tag("p", "{num_frames} frames of {width}x{height}. ".format(**video), _LEGEND),
        *(part for name in families for part in _family(name, families[name], other)),
        _tag("h2", "Videos"),
        *_scenes(report["trials"]),
        _tag("script", _SCRIPT),
        style=f"--aspect: {video['width']} / {video['height']}",
    )
    return "<!doctype html>\n" + tostring(
        _tag("html", head, body, lang="en"), "unicode", method="html"
    )


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def _estimate(estimate: dict[str, Any]) -> Element:
    interval = "" if estimate["low"] is None else " [{low:.3f}, {high:.3f}]".format(**estimate)
    return _tag("span", _number(estimate["mean"]), _tag("span", interval, class_="interval"))


def _table(headings: list[str], rows: list[Element]) -> Element:
    header = _tag("tr", *(_tag("th", heading) for heading in headings))
    return _tag("div", _tag("table", header, *rows), class_="scroll")


def _row(*cells: Element | str, **attributes: str) -> Element:
    return _tag("tr", *(_tag("td", cell) for cell in cells), **attributes)


def _family(name: str, family: dict[str, Any], other: str | None) -> Iterator[Element]:
    def row(label: str, summary: dict[str, Any], **attributes: str) -> Element:
        counts = summary["videos"], summary["sources"], summary["score"]["undefined"]
        scores = ("score", "no_action", "other", "difference")
        estimates = [_estimate(summary[score]) for score in scores if score in summary]
        record = ["{wins}, {losses}".format(**summary)] if other else []
        return _row(label, *map(str, counts), *estimates, *record, **attributes)

    headings = ["Action", "Videos", "Sources", "Undefined", "Score", "No action"]
    headings += [other, "Paired difference", "Better, worse"] if other else []
    variants = [row(*item) for item in family["variants"].items()]
    yield _tag("h2", name)
    yield _tag("p", f"Measured with: {', '.join(family['estimators']) or 'nothing'}.")
    yield _table(headings, [row("all", family["all"], class_="total"), *variants])
    if family["similarity"]:
        measures = [
            _row(measure.upper(), _estimate(values["score"]), _estimate(values["no_action"]))
            for measure, values in family["similarity"].items()
        ]
        yield _table(["Against the true video", "With the action", "No action"], measures)


def _scenes(rows: list[dict[str, Any]]) -> Iterator[Element]:
    for _, group in itertools.groupby(rows, lambda row: row["scene"]):
        scene = list(group)
        figures = [_figure(scene[0]["no_action_video"], "no action", [])]
        for overlay, families in itertools.groupby(scene, lambda row: row["overlay"]):
            trial = list(families)
            figures.append(_figure(overlay, trial[0]["name"], [*map(_scores, trial)]))
        yield _tag("h3", scene[0]["source"])
        yield _tag("p", scene[0]["prompt"])
        yield _tag("div", *figures, class_="videos")


def _scores(row: dict[str, Any]) -> str:
    result = row["action"]
    reason = result.get("undefined_reason") or result.get("reason", "ok")
    parts = [
        f"{row['family']} {_number(result['score'])}" + f" ({reason})" * (reason != "ok"),
        f"no action {_number(row['no_action']['score'])}",
    ]
    if row.get("other"):
        parts.append(f"other run {_number(row['other']['action']['score'])}")
    return ", ".join(parts)


def _figure(path: str, title: str, lines: list[str]) -> Element:
    switches = dict.fromkeys(("muted", "loop", "playsinline"), "")
    video = _tag("video", src=path, preload="none", **switches)
    caption = _tag("figcaption", _tag("a", title, href=path), *(_tag("small", x) for x in lines))
    return _tag("figure", video, caption)
