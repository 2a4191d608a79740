//! Renders a label-by-label matrix as a table and, for large label sets, as a heatmap.

use std::fmt::Write;

use maud::{Markup, html};

use super::page::{escape_name, render_name};
use crate::corpus::Dictionary;
use crate::labels::SpanLabel;

/// The maximum label counts of the table, of the table with large cells, and of the heatmap.
const MAX_TABLE_LABELS: usize = 32;
const MAX_LARGE_CELL_LABELS: usize = 10;
const MAX_HEATMAP_LABELS: usize = 512;

/// The number of colour levels for each sign.
const SHADE_COUNT: i32 = 8;

pub struct LabelMatrix<'a> {
    pub label_names: &'a Dictionary,
    /// The ids of the labels to show, most frequent first.
    pub labels_by_frequency: &'a [u32],
    /// The names of the row axis and the column axis.
    pub axis_names: [&'a str; 2],
    /// Returns the value at `(row, column)`, and its intensity from −1 (orange) to 1 (blue).
    pub get_cell: &'a dyn Fn(u32, u32) -> (f64, f64),
    /// The number of decimal places of a value.
    pub decimal_places: usize,
}

/// Maps `intensity` to a colour level. Rounds away from 0, so that any nonzero value is visible.
fn quantise_intensity(intensity: f64) -> i32 {
    ((intensity.abs().min(1.0) * f64::from(SHADE_COUNT)).ceil() * intensity.signum()) as i32
}

fn format_colour(level: i32) -> String {
    let saturated = if level < 0 { [176, 66, 0] } else { [0, 90, 150] };
    let mixed = saturated.map(|channel| 255 - (255 - channel) * level.abs() / SHADE_COUNT);
    format!("#{:02x}{:02x}{:02x}", mixed[0], mixed[1], mixed[2])
}

impl LabelMatrix<'_> {
    /// Renders the table of the most frequent labels, the heatmap and `list` side by side. The
    /// heatmap omits cells whose absolute intensity is at most `min_intensity`.
    pub fn render_with_list(&self, list: Markup, min_intensity: f64) -> Markup {
        html! { div.row { (self.render_table()) (self.render_heatmap(min_intensity)) (list) } }
    }

    fn render_table(&self) -> Markup {
        let mut label_ids = self.labels_by_frequency
            [..self.labels_by_frequency.len().min(MAX_TABLE_LABELS)]
            .to_vec();
        // Sort by entity type, so that B-X and I-X are adjacent.
        label_ids.sort_by_key(|&id| {
            let name = self.label_names.get(id);
            (SpanLabel::parse(name).map_or(name, |span| span.entity_type), name)
        });
        let ([row_axis, column_axis], format_label) =
            (self.axis_names, |id| escape_name(self.label_names.get(id)));
        // Cells that would round to 0 are left blank.
        let min_visible_value = 0.5 / 10f64.powi(self.decimal_places as i32);
        html! {
            p.aside.wide {
                "Rows are the " (row_axis) " label, and columns are the " (column_axis) " label."
                @if label_ids.len() < self.labels_by_frequency.len() {
                    " These are the " (label_ids.len()) " most frequent of "
                    (self.labels_by_frequency.len()) " labels."
                }
            }
            div.scroll { table.matrix.few[label_ids.len() <= MAX_LARGE_CELL_LABELS] {
                thead { tr {
                    th {}
                    @for &column in &label_ids {
                        th { (render_name(self.label_names.get(column))) }
                    }
                } }
                tbody { @for &row in &label_ids { tr {
                    th { (render_name(self.label_names.get(row))) }
                    @for &column in &label_ids {
                        @let (value, intensity) = (self.get_cell)(row, column);
                        @let level = quantise_intensity(intensity);
                        @let text_style = if level.abs() > 5 { ";color:#fff" } else { "" };
                        @if value.abs() < min_visible_value {
                            td {}
                        } @else {
                            td style={ "background:" (format_colour(level)) (text_style) }
                                title={ (format_label(row)) " → " (format_label(column)) }
                            { (format!("{value:.*}", self.decimal_places)) }
                        }
                    }
                } } }
            } }
        }
    }

    /// Renders the heatmap, or nothing if the table already shows every label.
    fn render_heatmap(&self, min_intensity: f64) -> Markup {
        let label_ids =
            &self.labels_by_frequency[..self.labels_by_frequency.len().min(MAX_HEATMAP_LABELS)];
        if label_ids.len() <= MAX_TABLE_LABELS {
            return html! {};
        }
        // One SVG path per colour level is a fifth of the size of one rectangle per cell.
        let mut paths = vec![String::new(); 2 * SHADE_COUNT as usize + 1];
        for (y, &row) in label_ids.iter().enumerate() {
            for (x, &column) in label_ids.iter().enumerate() {
                let (_, intensity) = (self.get_cell)(row, column);
                if intensity.abs() > min_intensity {
                    let _ = write!(
                        paths[(quantise_intensity(intensity) + SHADE_COUNT) as usize],
                        "M{x} {y}h1"
                    );
                }
            }
        }
        let label_count = label_ids.len();
        let level_paths = (-SHADE_COUNT..).zip(&paths).filter(|(_, path)| !path.is_empty());
        html! {
            figure {
                h3 {
                    @if label_count < self.labels_by_frequency.len() {
                        "The " (label_count) " most frequent labels"
                    } @else {
                        "All " (label_count) " labels"
                    }
                }
                svg width="530" height="530" viewBox={ "0 -0.5 " (label_count) " " (label_count) }
                    shape-rendering="crispEdges" style="outline:1px solid #aab4c0"
                {
                    @for (level, path) in level_paths {
                        path stroke=(format_colour(level)) d=(path) {}
                    }
                }
                figcaption { "Labels are in descending order of frequency, from the top left." }
            }
        }
    }
}
