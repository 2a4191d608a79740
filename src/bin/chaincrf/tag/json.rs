//! The JSON Lines that `tag --json` and `tag --spans` print.

use std::io::{self, Write};

use chaincrf::decode::{Path, Printer, Sink, TaggedSequence};

use super::{Args, write_value};

/// Prints one JSON object per sequence, each on its own line.
#[derive(Clone, Copy)]
pub struct JsonPrinter<'a> {
    pub args: &'a Args,
    /// Each label as a JSON string.
    pub labels: &'a [String],
}

/// Writes `open`, then `items` separated by commas, then `close`.
fn write_list<T>(
    writer: &mut Sink<'_>,
    open: &str,
    close: &str,
    items: impl IntoIterator<Item = T>,
    mut write_item: impl FnMut(&mut Sink<'_>, T) -> io::Result<()>,
) -> io::Result<()> {
    writer.write_all(open.as_bytes())?;
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            writer.write_all(b",")?;
        }
        write_item(writer, item)?;
    }
    writer.write_all(close.as_bytes())
}

impl JsonPrinter<'_> {
    /// Writes the JSON object of `path` without its closing brace, so that callers can add keys.
    fn write_path(self, writer: &mut Sink<'_>, path: Path<'_>) -> io::Result<()> {
        let labels = path.labels.iter().map(|&label| self.labels[label as usize].as_bytes());
        write_list(writer, "{\"labels\":[", "]", labels, |writer, label| writer.write_all(label))?;
        write_value(writer, ",\"score\":", path.score)?;
        write_value(writer, ",\"probability\":", path.probability)?;
        write_value(writer, ",\"log_probability\":", path.log_probability)?;
        if self.args.scores {
            write_value(writer, ",\"scores\":", path.token_scores)
        } else {
            Ok(())
        }
    }
}

impl Printer for JsonPrinter<'_> {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        self.args.check_forced_labels(tagged);
        let decoded = tagged.decoded;
        if !self.args.json {
            return write_spans(tagged, "{", writer).and_then(|()| writer.write_all(b"}\n"));
        }
        self.write_path(writer, decoded.get_best_path())?;
        if self.args.scores {
            write_value(writer, ",\"log_z\":", decoded.get_log_z())?;
        }
        if self.args.nbest.is_some() {
            write_list(writer, ",\"nbest\":[", "]", decoded.paths(), |writer, path| {
                self.write_path(writer, path)?;
                writer.write_all(b"}")
            })?;
        }
        if self.args.marginals {
            write_list(
                writer,
                ",\"marginals\":[",
                "]",
                0..tagged.get_token_count(),
                |writer, token_index| {
                    write_list(
                        writer,
                        "{",
                        "}",
                        self.labels.iter().zip(decoded.get_marginals(token_index)),
                        |writer, (label, probability)| {
                            writer.write_all(label.as_bytes())?;
                            write_value(writer, ":", probability)
                        },
                    )
                },
            )?;
        }
        if tagged.get_text().is_some() {
            let tokens = (0..tagged.get_token_count()).map(|t| tagged.locate_span(t..t + 1).1);
            write_list(writer, ",\"tokens\":[", "]", tokens, |writer, it| {
                write_value(writer, "", it)
            })?;
        }
        if self.args.spans {
            write_spans(tagged, ",", writer)?;
        }
        writer.write_all(b"}\n")
    }
}

/// Writes `prefix`, then the keys `text`, if the input is running text, and `spans`.
fn write_spans(tagged: &TaggedSequence<'_>, prefix: &str, writer: &mut Sink<'_>) -> io::Result<()> {
    writer.write_all(prefix.as_bytes())?;
    if let Some(text) = tagged.get_text() {
        write_value(writer, "\"text\":", text)?;
        writer.write_all(b",")?;
    }
    write_list(writer, "\"spans\":[", "]", tagged.decoded.get_spans(), |writer, span| {
        let (offsets, text) = tagged.locate_span(span.start..span.end);
        write_value(writer, "{\"start\":", offsets.start)?;
        write_value(writer, ",\"end\":", offsets.end)?;
        write_value(writer, ",\"label\":", &span.label)?;
        write_value(writer, ",\"text\":", text)?;
        write_value(writer, ",\"probability\":", span.probability)?;
        writer.write_all(b"}")
    })
}
