"""The speed-up of each workload as an SVG chart: bars from 1× on a logarithmic axis."""

import math
from html import escape

from .report import format_duration, format_ratio
from .results import Result, filter_by_prefix

WIDTH, PLOT_LEFT, PLOT_RIGHT, LINE_HEIGHT = 860, 250, 610, 22
# The left edge of the peer name column, and the right edges of the two time columns.
PEER_NAME_X, PEER_TIME_X, CHAINCRF_TIME_X = 635, 765, 840
# The chart draws its own background, so that it is legible in light and dark colour schemes.
STYLE = """
text { font: 13px system-ui, 'Segoe UI', Helvetica, Arial, sans-serif; fill: #1f2328 }
.background { fill: #ffffff; stroke: #d1d9e0 }
.grid { stroke: #d1d9e0 } .baseline { stroke: #59636e }
.muted { fill: #59636e; font-size: 12px } .strong { font-weight: 600 } .title { font-size: 17px }
.faster { fill: #1f77d0 } .slower { fill: #d1571a }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .muted { fill: #a0a8b2 }
  .faster { fill: #4493f8 } .slower { fill: #f0883e }
  .background { fill: #0d1117; stroke: #3d444d }
  .grid { stroke: #3d444d } .baseline { stroke: #a0a8b2 }
}
"""


def render_text(
    x: float, y: float, content: str, css_class: str = "", anchor: str = "start"
) -> str:
    position = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {position} class="{css_class}">{escape(content)}</text>'


def render_svg(results: list[Result]) -> str:
    sections = {
        "Training to equal objective, two cores": filter_by_prefix(results, "auto"),
        "Tagging, text to text, one thread": filter_by_prefix(results, "tag"),
        "Viterbi with 300 labels or more, one thread": filter_by_prefix(results, "viterbi"),
    }
    ratios = [
        result.speedup
        for section_results in sections.values()
        for result in section_results
        if result.speedup
    ]
    min_ratio, max_ratio = min([1, *(ratio / 1.2 for ratio in ratios)]), 1.7 * max([5, *ratios])

    def scale_x(ratio: float) -> float:
        plot_width, log_range = PLOT_RIGHT - PLOT_LEFT, math.log(max_ratio / min_ratio)
        return PLOT_LEFT + plot_width * math.log(ratio / min_ratio) / log_range

    ticks = [
        mantissa * 10.0**exponent
        for exponent in range(-3, 5)
        for mantissa in (1, 3)
        if min_ratio <= mantissa * 10.0**exponent <= max_ratio
    ]
    title = "chaincrf against the fastest of CRFsuite, Wapiti and CRF++"
    elements, y, has_stopped_peer = [render_text(20, 32, title, "strong title")], 36, False
    for heading, section_results in sections.items():
        if not section_results:
            continue
        y += LINE_HEIGHT + 6
        elements.append(render_text(20, y, heading, "strong"))
        elements.append(render_text(PEER_NAME_X, y, "Fastest peer", "muted strong"))
        elements.append(render_text(CHAINCRF_TIME_X, y, "chaincrf", "muted strong", "end"))
        y_attributes = f'y1="{y + 8}" y2="{y + 8 + LINE_HEIGHT * len(section_results)}"'
        for tick in ticks:
            css_class = "baseline" if tick == 1 else "grid"
            x = scale_x(tick)
            elements.append(f'<line x1="{x:.1f}" x2="{x:.1f}" {y_attributes} class="{css_class}"/>')
        y += 2
        for result in sorted(section_results, key=lambda result: -result.speedup):
            y += LINE_HEIGHT
            workload = result.row.workload
            name = workload.title if result.row.kind == "objective" else workload.corpus
            elements.append(render_text(PLOT_LEFT - 10, y, name[:34], anchor="end"))
            peer_run = result.peer_runs[result.fastest_peer]
            peer_seconds = result.get_seconds(peer_run)
            chaincrf_seconds = result.get_seconds(result.chaincrf_run)
            if not (peer_seconds and chaincrf_seconds):
                elements.append(render_text(scale_x(1) + 6, y, "not reached", "strong"))
                continue
            start, end = sorted([scale_x(1), scale_x(result.speedup)])
            bar_attributes = (
                f'x="{start:.1f}" y="{y - 12}" width="{end - start:.1f}" height="14" rx="2"'
            )
            css_class = "faster" if result.speedup >= 1 else "slower"
            elements.append(f'<rect {bar_attributes} class="{css_class}"/>')
            elements.append(render_text(end + 6, y, format_ratio(result.speedup), "strong"))
            has_stopped_peer |= peer_run.stop_reason == "limit"
            footnote_mark = " †" if peer_run.stop_reason == "limit" else ""
            elements.append(
                render_text(PEER_NAME_X, y, result.fastest_peer + footnote_mark, "muted")
            )
            elements.append(
                render_text(PEER_TIME_X, y, format_duration(peer_seconds), "muted", "end")
            )
            elements.append(
                render_text(CHAINCRF_TIME_X, y, format_duration(chaincrf_seconds), "muted", "end")
            )
    y += LINE_HEIGHT + 2
    elements += [render_text(scale_x(tick), y, f"{tick:g}×", "muted", "middle") for tick in ticks]
    y += LINE_HEIGHT - 4
    elements.append(
        render_text((PLOT_LEFT + PLOT_RIGHT) / 2, y, "times as fast (log scale)", "muted", "middle")
    )
    if has_stopped_peer:
        elements.append(render_text(PEER_NAME_X, y, "† stopped before converging", "muted"))
    height = y + 16
    svg_attributes = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    background_attributes = (
        f'x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6" class="background"'
    )
    header = [f'<svg xmlns="http://www.w3.org/2000/svg" {svg_attributes} role="img">']
    header += [
        f"<title>{title}</title>",
        f"<style>{STYLE}</style>",
        f"<rect {background_attributes}/>",
    ]
    return "\n".join([*header, *elements, "</svg>\n"])
