//! Reading and writing the text of a Wapiti model.

use std::borrow::Cow;
use std::fmt::NumBuffer;
use std::io::{self, Write};
use std::path::Path;

use super::{MODEL_KINDS, ModelFile};
use crate::interop::cursor::{Cursor, make_truncation_error};
use crate::interop::imported_model::check_label_count;
use crate::interop::{ModelFormat, add_file_context, make_format_error};
use crate::model::ModelKind;
use crate::support::memory;
use crate::{Error, Result};

pub(in crate::interop) fn has_signature(bytes: &[u8]) -> bool {
    bytes.starts_with(b"#mdl#")
}

/// The value of each hexadecimal digit, and 16 for any other byte. A branch between letters and
/// digits is unpredictable, and would account for half the time of opening a model.
const HEX_DIGIT_VALUES: [u8; 256] = {
    let (mut values, mut byte) = ([16; 256], 0);
    while byte < values.len() {
        if let Some(value) = (byte as u8 as char).to_digit(16) {
            values[byte] = value as u8;
        }
        byte += 1;
    }
    values
};

/// Parses the part after `0x` of a number in C's `%a` format, with a mantissa of at most 64 bits.
#[inline]
fn parse_hex_float(text: &mut Cursor<'_>) -> Option<f64> {
    let mut mantissa = 0_u64;
    let mut read_hex_digits = |text: &mut Cursor<'_>| {
        let values = text
            .0
            .iter()
            .map(|&byte| HEX_DIGIT_VALUES[usize::from(byte)])
            .take_while(|&value| value < 16);
        let count = values.inspect(|&value| mantissa = mantissa << 4 | u64::from(value)).count();
        text.0 = &text.0[count..];
        count
    };
    let integer_digits = read_hex_digits(text);
    let fraction_digits = if text.consume_byte(b'.') { read_hex_digits(text) } else { 0 };
    if !(1..=16).contains(&(integer_digits + fraction_digits))
        || !(text.consume_byte(b'p') || text.consume_byte(b'P'))
    {
        return None;
    }
    let is_negative = text.0.first() == Some(&b'-');
    let _ = text.consume_byte(if is_negative { b'-' } else { b'+' });
    let magnitude = text.read_decimal()?.min(1 << 16) as i64;
    let exponent = (if is_negative { -magnitude } else { magnitude } - 4 * fraction_digits as i64)
        .clamp(-2044, 2046);
    // Apply the exponent as two factors, so that each is a normal `f64`.
    let power_of_two = |exponent: i64| f64::from_bits(((exponent + 1023) as u64) << 52);
    Some(mantissa as f64 * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2))
}

/// Parses a finite number from `text`, in C's hexadecimal notation or in decimal.
#[inline]
pub(super) fn parse_float(text: &mut Cursor<'_>) -> Option<f64> {
    let is_negative = text.0.first() == Some(&b'-');
    let number = if let [b'0', b'x' | b'X', rest @ ..] = &text.0[usize::from(is_negative)..] {
        text.0 = rest;
        f64::from_bits(parse_hex_float(text)?.to_bits() | u64::from(is_negative) << 63)
    } else {
        let (number, length) = fast_float2::parse_partial(text.0).ok()?;
        text.0 = &text.0[length..];
        number
    };
    Some(number).filter(|number| number.is_finite())
}

/// Parses the numeric fields of the next line, which must start with `tag`.
fn parse_header(cursor: &mut Cursor<'_>, tag: &str) -> Result<Vec<usize>> {
    let numbers =
        cursor.read_line()?.trim_ascii_end().strip_prefix(tag.as_bytes()).and_then(|line| {
            line.split(|byte| b"#/".contains(byte))
                .map(|text| str::from_utf8(text).ok()?.parse().ok())
                .collect()
        });
    numbers.ok_or_else(|| make_header_error(tag))
}

fn make_header_error(tag: &str) -> Error {
    make_format_error(format!("the header line `{tag}` is missing or malformed"))
}

/// Reads `count` strings, each formatted as `LENGTH:BYTES,` on its own line.
fn read_strings<'a, T: From<&'a [u8]>>(cursor: &mut Cursor<'a>, count: usize) -> Result<Vec<T>> {
    let mut strings = Vec::with_capacity(count.min(cursor.0.len() / 16));
    for _ in 0..count {
        let string = cursor.read_terminated_decimal(b':').and_then(|length| {
            let string = cursor.0.split_off(..usize::try_from(length).ok()?)?;
            cursor.0 = cursor.0.strip_prefix(b",\n").or_else(|| cursor.0.strip_prefix(b",\r\n"))?;
            Some(string)
        });
        strings.push(string.ok_or_else(make_truncation_error)?.into());
    }
    Ok(strings)
}

/// Reads a `#qrk#` section, Wapiti's string table.
fn read_string_table<'a, T: From<&'a [u8]>>(cursor: &mut Cursor<'a>) -> Result<Vec<T>> {
    match parse_header(cursor, "#qrk#")?[..] {
        [count] => read_strings(cursor, count),
        _ => Err(make_header_error("#qrk#")),
    }
}

/// Appends `value` to `line` in C's `%a` format.
fn push_hex_float(value: f64, line: &mut Vec<u8>) {
    let (biased_exponent, mut fraction) =
        ((value.to_bits() >> 52) as i32 & 0x7ff, value.to_bits() << 12);
    line.extend(value.is_sign_negative().then_some(b'-'));
    line.extend(if biased_exponent == 0 { b"0x0" } else { b"0x1" });
    line.extend((fraction != 0).then_some(b'.'));
    while fraction != 0 {
        line.push(b"0123456789abcdef"[(fraction >> 60) as usize]);
        fraction <<= 4;
    }
    let exponent = biased_exponent.max(1) - 1023;
    line.extend(if exponent < 0 { b"p-" } else { b"p+" });
    line.extend(exponent.abs().format_into(&mut NumBuffer::new()).as_bytes());
}

fn write_strings(strings: &[impl AsRef<[u8]>], out: &mut dyn Write) -> io::Result<()> {
    let mut buffer = NumBuffer::new();
    strings.iter().map(AsRef::as_ref).try_for_each(|string| {
        [string.len().format_into(&mut buffer).as_bytes(), b":", string, b",\n"]
            .iter()
            .try_for_each(|part| out.write_all(part))
    })
}

impl<'a> ModelFile<'a> {
    /// Parses the bytes of a Wapiti model file. `path` is used only in error messages.
    pub fn parse(path: &Path, file: &'a [u8]) -> Result<Self> {
        Self::parse_bytes(file).map_err(add_file_context(path, ModelFormat::Wapiti))
    }

    pub(super) fn parse_bytes(file: &'a [u8]) -> Result<Self> {
        let cursor = &mut Cursor(file);
        let (kind, weight_count) = match parse_header(cursor, "#mdl#")?[..] {
            [weight_count] => (ModelKind::Maxent, weight_count),
            [kind @ 0..3, weight_count] => (MODEL_KINDS[kind], weight_count),
            _ => return Err(make_header_error("#mdl#")),
        };
        let (pattern_count, highest_column, isolated) = match parse_header(cursor, "#rdr#")?[..] {
            [pattern_count, column] => (pattern_count, column, false),
            [pattern_count, column, isolated] => (pattern_count, column, isolated != 0),
            _ => return Err(make_header_error("#rdr#")),
        };
        let (patterns, labels) =
            (read_strings::<Cow<'_, _>>(cursor, pattern_count)?, read_string_table(cursor)?);
        check_label_count(labels.len())?;
        let attributes = read_string_table(cursor)?;
        let mut weights = memory::with_capacity(weight_count.min(cursor.0.len() / 16));
        for number in 1..=weight_count {
            let (start, index) = (*cursor, cursor.read_terminated_decimal(b'='));
            match index.zip(parse_float(cursor)) {
                Some(weight)
                    if cursor.consume_byte(b'\n')
                        || cursor.read_line()?.trim_ascii().is_empty() =>
                {
                    weights.push(weight)
                }
                _ if !start.0.contains(&b'\n') => return Err(make_truncation_error()),
                _ => {
                    return Err(make_format_error(format!(
                        "weight {number} does not have the format INDEX=NUMBER"
                    )));
                }
            }
        }
        if !cursor.0.trim_ascii().is_empty() {
            return Err(make_format_error("found more weights than the header declares"));
        }
        let mut contents =
            Self { kind, patterns, highest_column, isolated, labels, attributes, weights };
        contents.normalise_weights();
        match contents.weights.last() {
            Some(&(index, _)) if index >= contents.get_counts().1 => {
                Err(make_format_error(format!("weight index {index} belongs to no attribute")))
            }
            _ => Ok(contents),
        }
    }

    /// Writes the model file.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let kind_index = MODEL_KINDS.iter().take_while(|&&kind| kind != self.kind).count();
        writeln!(out, "#mdl#{kind_index}#{}", self.weights.len())?;
        writeln!(
            out,
            "#rdr#{}/{}/{}",
            self.patterns.len(),
            self.highest_column,
            u8::from(self.isolated)
        )?;
        write_strings(&self.patterns, out)?;
        writeln!(out, "#qrk#{}", self.labels.len())?;
        write_strings(&self.labels, out)?;
        writeln!(out, "#qrk#{}", self.attributes.len())?;
        write_strings(&self.attributes, out)?;
        let mut lines = Vec::new();
        self.weights.chunks(1 << 12).try_for_each(|weights| {
            lines.clear();
            for &(index, weight) in weights {
                lines.extend(index.format_into(&mut NumBuffer::new()).as_bytes());
                lines.push(b'=');
                push_hex_float(weight, &mut lines);
                lines.push(b'\n');
            }
            out.write_all(&lines)
        })
    }
}
