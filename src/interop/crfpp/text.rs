//! The text format: a header, the labels, the template, the attributes and the weights. Sections
//! are separated by an empty line.

use std::io::{self, Write};

use super::{ModelFile, VERSIONS};
use crate::Result;
use crate::interop::cursor::Cursor;
use crate::interop::make_format_error;

pub(super) fn has_signature(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version:")
}

pub(super) fn parse_model(file: &[u8]) -> Result<ModelFile<'_>> {
    // Unless the first line ends in CRLF, a CR is part of a name, as it is in CRF++.
    let is_crlf = Cursor(file).read_line()?.ends_with(b"\r");
    let mut cursor = Cursor(file);
    let mut read_section = || {
        let lines = std::iter::from_fn(|| match cursor.read_line() {
            Ok(line) => Some(line.strip_suffix(b"\r").filter(|_| is_crlf).unwrap_or(line))
                .filter(|line| !line.is_empty())
                .map(Ok),
            error => Some(error),
        });
        lines.collect::<Result<Vec<_>>>()
    };
    let (header, labels, lines, attributes) =
        (read_section()?, read_section()?, read_section()?, read_section()?);
    let parse_field = |name: &str| {
        let text = header.iter().find_map(|line| line.strip_prefix(name.as_bytes()));
        let number = text.and_then(|text| str::from_utf8(text).ok()?.trim().parse::<usize>().ok());
        number.ok_or_else(|| {
            make_format_error(format!("the header line `{name}` is missing or malformed"))
        })
    };
    let version = parse_field("version:")?;
    if !VERSIONS.contains(&version) {
        return Err(make_format_error(format!("found version {version}, expected 100 to 199")));
    }
    let parse_attribute = |line| {
        let mut line = Cursor(line);
        let offset =
            line.read_terminated_decimal(b' ').and_then(|offset| usize::try_from(offset).ok());
        Ok((line.0.into(), offset.ok_or_else(|| make_format_error("an attribute has no offset"))?))
    };
    let attributes = attributes.into_iter().map(parse_attribute).collect::<Result<_>>()?;
    let parse_weight = |number| {
        let weight = fast_float2::parse(cursor.read_line()?.trim_ascii());
        weight.map_err(|_| make_format_error(format!("weight {number} is not a number")))
    };
    let weights = (0..parse_field("maxid:")?).map(parse_weight).collect::<Result<_>>()?;
    if !cursor.0.trim_ascii().is_empty() {
        return Err(make_format_error("found more weights than the header declares"));
    }
    let lines = lines.into_iter().map(Into::into).collect();
    Ok(ModelFile { column_count: parse_field("xsize:")?, labels, lines, attributes, weights })
}

impl ModelFile<'_> {
    /// Writes the text format, which `crf_learn -t` outputs in addition to the binary format.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let (version, weight_count, column_count) =
            (VERSIONS.start, self.weights.len(), self.column_count);
        writeln!(
            out,
            "version: {version}\ncost-factor: 1\nmaxid: {weight_count}\nxsize: {column_count}\n"
        )?;
        for section in [self.labels.join(&b'\n'), self.lines.join(&b'\n')] {
            out.write_all(&section)?;
            out.write_all(b"\n\n")?;
        }
        for (name, offset) in &self.attributes {
            write!(out, "{offset} ")?;
            out.write_all(name)?;
            writeln!(out)?;
        }
        writeln!(out)?;
        self.weights.iter().try_for_each(|weight| writeln!(out, "{weight:.16}"))
    }
}
