//! Line and point plots, as inline SVG. Titles and legends are HTML, so that they can wrap.

use maud::{Markup, PreEscaped, html};
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use crate::bench::format_significant;

const PLOT_SIZE: (u32, u32) = (530, 320);

/// The Okabe-Ito palette, which is distinguishable with colour vision deficiency.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(70, 80, 92),
];

/// The index in `COLOURS` for reference lines, such as a limit.
pub const NEUTRAL_COLOUR_INDEX: usize = 6;

/// A series with at most this many points has a marker on each point.
const MAX_MARKED_POINTS: usize = 60;

/// The scale of an axis, with its title.
#[derive(Debug, Clone, Copy)]
pub enum Axis<'a> {
    Linear(&'a str),
    /// A linear scale of integers that starts at 0.
    Count(&'a str),
    /// A logarithmic scale with ticks at powers of the given base. Non-positive values are omitted.
    Log(&'a str, f64),
}

#[derive(Debug, Clone)]
pub struct Series {
    pub name: String,
    pub colour_index: usize,
    pub points: Vec<[f64; 2]>,
}

#[derive(Debug, Clone)]
pub struct Plot<'a> {
    pub title: &'a str,
    pub axes: [Axis<'a>; 2],
    pub series: Vec<Series>,
    pub caption: &'a str,
}

impl Series {
    pub fn new(
        name: &str,
        colour_index: usize,
        points: impl IntoIterator<Item = [f64; 2]>,
    ) -> Self {
        Self { name: name.into(), colour_index, points: points.into_iter().collect() }
    }
}

impl Axis<'_> {
    fn get_title(&self) -> &str {
        let (Self::Linear(title) | Self::Count(title) | Self::Log(title, _)) = self;
        title
    }

    fn can_plot(self, value: f64) -> bool {
        value.is_finite() && (value > 0.0 || !matches!(self, Self::Log(..)))
    }

    /// Returns a non-empty range that contains `values` and is wide enough for distinct tick
    /// labels.
    fn compute_range(self, values: impl Iterator<Item = f64>) -> std::ops::Range<f64> {
        let (low, high) = values
            .fold((f64::MAX, f64::MIN), |(low, high), value| (value.min(low), value.max(high)));
        match self {
            Self::Linear(_) => {
                let margin = (0.05 * (high - low)).max(0.04 * high.abs()).max(1e-6);
                low - margin..high + margin
            }
            Self::Count(_) => 0.0..(1.04 * high).max(8.0),
            Self::Log(_, base) => {
                let low = (low.log(base) + 1e-9).floor();
                let high = (high.log(base) - 1e-9).ceil().max(low + 1.0);
                base.powf(low - 0.02)..base.powf(high + 0.02)
            }
        }
    }

    fn format_tick(self, value: f64) -> String {
        match self {
            Self::Log(_, 2.0) => format!("{value:.0}"),
            _ => format_significant(value),
        }
    }
}

impl Plot<'_> {
    /// Renders the figure, or nothing if no point can be plotted.
    pub fn render_figure(mut self) -> Markup {
        let [x_axis, y_axis] = self.axes;
        for series in &mut self.series {
            series.points.retain(|point| x_axis.can_plot(point[0]) && y_axis.can_plot(point[1]));
        }
        self.series.retain(|series| !series.points.is_empty());
        let Some(svg) = (!self.series.is_empty()).then(|| self.render_svg()).flatten() else {
            return html! {};
        };
        html! {
            figure {
                h3 { (self.title) }
                (PreEscaped(svg))
                figcaption {
                    @for series in self.series.iter().filter(|series| !series.name.is_empty()) {
                        @let RGBColor(r, g, b) = COLOURS[series.colour_index % COLOURS.len()];
                        span { i style={ "background:rgb(" (r) "," (g) "," (b) ")" } {} (series.name) }
                        " "
                    }
                    div { (self.caption) }
                }
            }
        }
    }

    fn render_svg(&self) -> Option<String> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let [x, y] = [0, 1].map(|axis_index| {
            self.axes[axis_index].compute_range(points().map(|point| point[axis_index]))
        });
        match self.axes {
            [Axis::Log(_, x_base), Axis::Log(_, y_base)] => {
                self.draw_chart(x.log_scale().base(x_base), y.log_scale().base(y_base))
            }
            [Axis::Log(_, base), _] => self.draw_chart(x.log_scale().base(base), y),
            [_, Axis::Log(_, base)] => self.draw_chart(x, y.log_scale().base(base)),
            _ => self.draw_chart(x, y),
        }
    }

    /// `plotters` escapes the text that it draws. Drawing into a string cannot fail.
    fn draw_chart<X, Y>(&self, x_range: X, y_range: Y) -> Option<String>
    where
        X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let (mut svg, [x, y]) = (String::new(), self.axes);
        let area = SVGBackend::with_string(&mut svg, PLOT_SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin_top(10)
            .margin_right(20)
            .x_label_area_size(44)
            .y_label_area_size(66)
            .build_cartesian_2d(x_range, y_range)
            .ok()?;
        chart
            .configure_mesh()
            .x_labels(if matches!(x, Axis::Log(..)) { 12 } else { 9 })
            .y_labels(9)
            .x_desc(x.get_title())
            .y_desc(y.get_title())
            .x_label_formatter(&|&value| x.format_tick(value))
            .y_label_formatter(&|&value| y.format_tick(value))
            .label_style(("sans-serif", 15).into_font().color(&COLOURS[NEUTRAL_COLOUR_INDEX]))
            .axis_style(RGBColor(170, 180, 192))
            .bold_line_style(RGBColor(233, 237, 241))
            .light_line_style(TRANSPARENT)
            .draw()
            .ok()?;
        for Series { colour_index, points, .. } in &self.series {
            let marker_size = match points.len() {
                _ if *colour_index == NEUTRAL_COLOUR_INDEX => 0,
                1 => 5,
                count => 2 * u32::from(count <= MAX_MARKED_POINTS),
            };
            let style = COLOURS[colour_index % COLOURS.len()].filled().stroke_width(2);
            let line = LineSeries::new(points.iter().map(|&[x, y]| (x, y)), style);
            chart.draw_series(line.point_size(marker_size)).ok()?;
        }
        area.present().ok()?;
        drop((chart, area));
        Some(svg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_test_plot(text: &str, axes: [Axis<'_>; 2], points: &[[f64; 2]]) -> String {
        let series = vec![Series::new(text, 0, points.iter().copied())];
        Plot { title: text, axes, series, caption: text }.render_figure().into_string()
    }

    #[test]
    fn text_is_escaped_in_svg_and_caption() {
        let text = "</text><x a=\"&\">";
        let figure =
            render_test_plot(text, [Axis::Linear(text), Axis::Log(text, 10.0)], &[[1.0, 1.0]]);
        assert_eq!(figure.matches("&lt;/text&gt;&lt;x a=&quot;&amp;&quot;&gt;").count(), 5);
        assert!(!figure.contains("<x"));
    }

    #[test]
    fn extreme_values_render_valid_svg_or_no_figure() {
        for axis in [Axis::Linear(""), Axis::Count(""), Axis::Log("", 2.0), Axis::Log("", 10.0)] {
            for values in [[1.0, 1.0], [0.0, 1e-30], [1e-12, 1e30], [f64::NAN, 5.0]] {
                let figure = render_test_plot("", [axis; 2], &values.map(|value| [value; 2]));
                assert!(figure.contains("<svg") && !figure.contains("NaN"), "{axis:?} {values:?}");
            }
            assert_eq!(render_test_plot("", [axis; 2], &[[1.0, f64::INFINITY]]), "");
        }
    }
}
