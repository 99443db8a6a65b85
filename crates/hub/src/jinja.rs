//! Jinja as transformers sets it up for chat templates.

use std::io::{self, Write};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// The name of an environment's one template.
pub(crate) const NAME: &str = "chat template";

/// The most instructions of one rendering. A template comes from a stranger, and may never end.
const FUEL: u64 = 50_000_000;
const WIDEST_INDENT: usize = 64;

/// An environment that has the template `source`.
pub(crate) fn environment(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(invalid(message))
    });
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    environment.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(environment)
}

/// Transformers' own `{% generation %}` only marks text, so it is as good as `{% if true %}`.
fn without_generation_tags(source: &str) -> String {
    let mut pieces: Vec<String> = source.split("{%").map(String::from).collect();
    for piece in &mut pieces[1..] {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+', ' ']) {
            "generation" => *piece = piece.replacen("generation", "if true", 1),
            "endgeneration" => *piece = piece.replacen("endgeneration", "endif", 1),
            _ => {}
        }
    }
    pieces.join("{%")
}

/// Python's `json.dumps`, which has spaces after its separators and escapes no HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let sorts_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;

    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if sorts_keys {
        value.sort_all_objects();
    }
    let text = match (indent, separators.as_deref()) {
        (Some(indent), _) => {
            let spaces = vec![b' '; indent.min(WIDEST_INDENT)];
            written(&value, PrettyFormatter::with_indent(&spaces))?
        }
        (None, Some([item, key])) => written(&value, Separators { item, key })?,
        (None, _) => written(&value, Separators { item: ", ", key: ": " })?,
    };
    if !is_ascii {
        return Ok(text);
    }
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escaped).collect())
}

fn written(value: &serde_json::Value, formatter: impl Formatter) -> Result<String, Error> {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter)).map_err(invalid)?;
    String::from_utf8(bytes).map_err(invalid)
}

/// What follows each item but the last, and each key.
struct Separators<'a> {
    item: &'a str,
    key: &'a str,
}

impl Formatter for Separators<'_> {
    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { out.write_all(self.item.as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.key.as_bytes())
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
