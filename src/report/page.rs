//! The HTML components that all reports share. All text is inserted through `maud`, which escapes
//! it.

use std::path::Path;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::eval::{escape_control_characters, format_name};

/// The maximum number of characters shown of a name, which may occur many times in a page.
const MAX_NAME_LENGTH: usize = 200;

/// A table with more rows scrolls, so its heading shows the row count.
const MAX_VISIBLE_ROWS: usize = 24;

pub fn render_page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// Converts `name` to text of bounded length. Control characters are escaped, because a browser
/// would drop them.
pub fn escape_name(name: &[u8]) -> String {
    let escaped = escape_control_characters(&format_name(name));
    match escaped.char_indices().nth(MAX_NAME_LENGTH) {
        Some((end, _)) => format!("{}…", &escaped[..end]),
        None => escaped,
    }
}

/// Renders a label or attribute in a `bdi` element, so that its text direction cannot reorder the
/// surrounding text.
pub fn render_name(name: &[u8]) -> Markup {
    html! { bdi { (escape_name(name)) } }
}

/// Renders a definition list of `files`, keyed by role, followed by `metadata`.
pub fn render_metadata(files: &[(&str, &Path)], metadata: &[(&str, String)]) -> Markup {
    html! {
        dl {
            @for (role, path) in files {
                dt { (role) }
                dd { (render_name(path.as_os_str().as_encoded_bytes())) }
            }
            @for (key, value) in metadata { dt { (key) } dd { (escape_control_characters(value)) } }
        }
    }
}

/// Renders a table with the heading `title`, or nothing if `rows` is empty. Columns are
/// right-aligned, except the first and those in `text_columns`.
pub fn render_table(
    title: &str,
    columns: &[&str],
    text_columns: &[&str],
    rows: impl IntoIterator<Item = Vec<Markup>>,
) -> Markup {
    let rows = Vec::from_iter(rows);
    html! {
        @if !rows.is_empty() {
            div {
                h3 {
                    (title)
                    @if rows.len() > MAX_VISIBLE_ROWS { span.aside { " (" (rows.len()) " rows)" } }
                }
                div.scroll { table {
                    thead { tr {
                        @for column in columns {
                            th.words[text_columns.contains(column)] { (column) }
                        }
                    } }
                    tbody { @for row in rows { tr {
                        @for (cell, column) in row.iter().zip(columns) {
                            td.words[text_columns.contains(column)] { (cell) }
                        }
                    } } }
                } }
            }
        }
    }
}

pub fn render_cell(value: impl std::fmt::Display) -> Markup {
    html! { (value.to_string()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_escaped_and_truncated() {
        assert_eq!(render_name(b"<a\xff>").into_string(), r"<bdi>&lt;a\xff&gt;</bdi>");
        assert_eq!(escape_name("é\0\r".as_bytes()), r"é\u{0}\r");
        assert_eq!(escape_name("é".repeat(999).as_bytes()).chars().count(), MAX_NAME_LENGTH + 1);
    }
}
