//! Writes JSON as Python's `json.dumps` does, since a model has learnt its tools in exactly that form.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

/// The arguments of `json.dumps`. The default is transformers', in which `ensure_ascii` is off.
#[derive(Default)]
pub struct Dumps {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    /// After an item, and after a key.
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
}

struct Writer<'a> {
    options: &'a Dumps,
    depth: usize,
    is_empty: bool,
}

pub fn python_json(value: &Value) -> String {
    Dumps::default().write(value)
}

impl Dumps {
    pub fn write(&self, value: &Value) -> String {
        let mut sorted = self.sort_keys.then(|| value.clone());
        sorted.iter_mut().for_each(Value::sort_all_objects);
        let mut json = Vec::new();
        let mut serializer = Serializer::with_formatter(&mut json, Writer { options: self, depth: 0, is_empty: true });
        sorted.as_ref().unwrap_or(value).serialize(&mut serializer).expect("a value can be written to memory");
        String::from_utf8(json).expect("JSON is text")
    }
}

impl Writer<'_> {
    fn new_line(&self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        self.options.indent.iter().try_for_each(|indent| write!(out, "\n{}", indent.repeat(self.depth)))
    }

    fn open(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.is_empty = true;
        out.write_all(bracket)
    }

    fn close(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if !std::mem::take(&mut self.is_empty) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for Writer<'_> {
    fn begin_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        let usual = if self.options.indent.is_some() { "," } else { ", " };
        if !first {
            out.write_all(self.options.separators.as_ref().map_or(usual, |(item, _)| item).as_bytes())?;
        }
        self.is_empty = false;
        self.new_line(out)
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.options.separators.as_ref().map_or(": ", |(_, key)| key).as_bytes())
    }

    /// Rust takes to an exponent at the same sizes as Python, which gives it a sign and at least two digits.
    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
            Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
            None => out.write_all(text.as_bytes()),
        }
    }

    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if !self.options.ensure_ascii {
            return out.write_all(fragment.as_bytes());
        }
        let mut units = fragment.encode_utf16();
        units.try_for_each(|unit| if unit < 0x7f { out.write_all(&[unit as u8]) } else { write!(out, "\\u{unit:04x}") })
    }
}
