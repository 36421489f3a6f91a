//! The object round a call that is written in JSON, in any spacing: `{"name": "f", "arguments": ...}`.

#[derive(Debug, PartialEq)]
pub enum Opening<'a> {
    Incomplete,
    /// It is not a call.
    Other,
    /// The arguments come next. Where they are first, the name is after them.
    Complete {
        name: Option<&'a str>,
    },
}

pub fn read_opening(text: &str) -> Opening<'_> {
    let read = || {
        let mut rest = expect(text, '{')?;
        let mut name = None;
        loop {
            let (key, after) = string(rest)?;
            let after = expect(after, ':')?;
            let (value, after) = match key {
                "arguments" | "parameters" => return Ok(name),
                "name" | "type" => string(after)?,
                _ => return Err(Opening::Other),
            };
            name = if key == "name" { Some(value) } else { name };
            rest = expect(after, ',')?;
        }
    };
    read().map_or_else(|why| why, |name| Opening::Complete { name })
}

/// In what follows arguments that came first.
pub fn read_late_name(text: &str) -> Option<&str> {
    let (key, after) = string(expect(text, ',').ok()?).ok()?;
    string(expect(after, ':').ok()?).ok().filter(|_| key == "name").map(|(name, _)| name)
}

fn expect(text: &str, mark: char) -> Result<&str, Opening<'static>> {
    match text.trim_start() {
        "" => Err(Opening::Incomplete),
        text => text.strip_prefix(mark).ok_or(Opening::Other),
    }
}

/// No name has an escape.
fn string(text: &str) -> Result<(&str, &str), Opening<'static>> {
    expect(text, '"')?.split_once('"').ok_or(Opening::Incomplete)
}
