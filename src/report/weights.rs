//! Renders a model's transition matrix and its largest feature weights.

use maud::{Markup, html};

use super::matrix::LabelMatrix;
use super::page::{render_cell, render_name, render_table};
use crate::corpus::Dictionary;
use crate::decode::{Weight, find_largest_weights};
use crate::model::{Model, Table};

/// The number of weights in each list, and the number shown per label.
const LISTED_WEIGHT_COUNT: usize = 20;
const WEIGHTS_PER_LABEL: usize = 6;

/// Renders the weights of largest magnitude in `weight_table`. `row_names` is `None` if that table
/// has a single row.
fn render_largest_weights(
    title: &str,
    model: &Model,
    weight_table: &Table,
    row_names: Option<&Dictionary>,
    columns: &[&str],
) -> Markup {
    let labels = &model.get_vocabulary().labels;
    let make_row = |Weight { row, cell: cell_index, value }| {
        let from = columns.contains(&"from").then_some(cell_index / labels.len());
        let ids = from.into_iter().chain([cell_index % labels.len()]);
        let names = row_names.map(|names| names.get(row as u32)).into_iter();
        let names = names.chain(ids.map(|id| labels.get(id as u32)));
        names.map(render_name).chain([render_cell(format!("{value:.3}"))]).collect()
    };
    let weights =
        find_largest_weights(weight_table, model.get_weights(), LISTED_WEIGHT_COUNT, |_| true);
    render_table(title, columns, &columns[..columns.len() - 1], weights.into_iter().map(make_row))
}

/// Renders the transition matrix. `labels_by_frequency` contains the model's label ids, most
/// frequent first.
pub fn render_transitions(model: &Model, labels_by_frequency: &[u32]) -> Markup {
    let (label_names, table) =
        (&model.get_vocabulary().labels, model.get_layout().get_transition_table());
    let Some(largest_weight) = find_largest_weights(table, model.get_weights(), 1, |_| true).pop()
    else {
        return html! { p { "The model has no weights for transitions." } };
    };
    let matrix = LabelMatrix {
        label_names,
        labels_by_frequency,
        axis_names: ["previous", "next"],
        decimal_places: if largest_weight.value.abs() < 1.0 { 2 } else { 1 },
        get_cell: &|from, to| {
            let index =
                table.get_row(0).find_weight_index(from as usize * label_names.len() + to as usize);
            let weight = index.map_or(0.0, |index| model.get_weights()[index]);
            (weight.into(), (weight / largest_weight.value.abs()).into())
        },
    };
    let largest_weights_table = render_largest_weights(
        "Strongest transitions",
        model,
        table,
        None,
        &["from", "to", "weight"],
    );
    html! {
        p.aside { "Weights: blue is positive, and orange is negative." }
        (matrix.render_with_list(largest_weights_table, 0.02))
    }
}

pub fn render_features(model: &Model, labels_by_frequency: &[u32]) -> Markup {
    let (vocabulary, layout) = (model.get_vocabulary(), model.get_layout());
    let mut top_attributes = vec![Vec::<(f32, u32)>::new(); layout.get_label_count()];
    for row in 0..layout.get_node_table().get_row_count() {
        for (label, index) in layout.get_node_table().get_row(row).iter_entries() {
            let (entries, weight) = (&mut top_attributes[label], model.get_weights()[index]);
            if weight > entries.get(WEIGHTS_PER_LABEL - 1).map_or(0.0, |last| last.0) {
                entries.insert(
                    entries.partition_point(|other| other.0 >= weight),
                    (weight, row as u32),
                );
                entries.truncate(WEIGHTS_PER_LABEL);
            }
        }
    }
    let label_rows = labels_by_frequency.iter().map(|&label| {
        let chips = html! {
            @for &(weight, row) in &top_attributes[label as usize] {
                span.chip {
                    (render_name(vocabulary.nodes.get(row)))
                    span.aside { (format!(" {weight:.2}")) }
                }
            }
        };
        vec![render_name(vocabulary.labels.get(label)), chips]
    });
    let node_table = render_largest_weights(
        "Node attributes",
        model,
        layout.get_node_table(),
        Some(&vocabulary.nodes),
        &["attribute", "label", "weight"],
    );
    let edge_table = render_largest_weights(
        "Edge attributes",
        model,
        layout.get_edge_table(),
        Some(&vocabulary.edges),
        &["attribute", "from", "to", "weight"],
    );
    let columns = ["label", "attributes"];
    html! {
        div.row { (node_table) (edge_table) }
        (render_table("Largest positive weights per label", &columns, &columns[1..], label_rows))
    }
}
