//! Translates the EBNF of llama.cpp, XGrammar, SGLang and vLLM, which is called GBNF, into Lark.
//!
//! All that does not recurse becomes a terminal. That is far faster to match, and within a terminal the lexer cannot
//! take too long a match.

use std::collections::HashMap;
use std::fmt::Write;

const MAX_NESTING: usize = 64;

enum Item<'a> {
    /// A string or a regex, in Lark.
    Atom(String),
    Rule(&'a str),
    Group(Vec<Vec<Repeated<'a>>>),
}

/// With its repetition, such as `*` or `{2,5}`, or none.
type Repeated<'a> = (Item<'a>, &'a str);

/// Whether its first rule is written as GBNF's are.
pub fn is_gbnf(grammar: &str) -> bool {
    Reader(grammar).at_rule()
}

pub fn to_lark(grammar: &str) -> Result<String, String> {
    let mut reader = Reader(grammar);
    let mut rules = Vec::new();
    while !reader.rest().is_empty() {
        let name = reader.name().filter(|_| reader.eat("::=")).ok_or_else(|| reader.unexpected())?;
        rules.push((name, Item::Group(reader.alternatives(0)?)));
    }
    let numbers: HashMap<_, _> = rules.iter().enumerate().map(|(number, (name, _))| (*name, number)).collect();
    let mut users = vec![Vec::new(); rules.len()];
    let mut unresolved = Vec::new();
    for (number, (name, body)) in rules.iter().enumerate() {
        if numbers[name] != number {
            return Err(format!("the rule {name} is defined twice"));
        }
        let used = body.rules();
        for other in &used {
            users[*numbers.get(other).ok_or(format!("there is no rule {other}"))?].push(number);
        }
        unresolved.push(used.len());
    }
    // A rule is regular once all that it uses are.
    let mut regular: Vec<_> = (0..rules.len()).filter(|number| unresolved[*number] == 0).collect();
    while let Some(number) = regular.pop() {
        for user in &users[number] {
            unresolved[*user] -= 1;
            regular.extend((unresolved[*user] == 0).then_some(*user));
        }
    }
    let is_regular = unresolved.into_iter().map(|count| count == 0).collect();
    let mut writer = Writer { numbers, is_regular, text: String::new(), runs: 0 };
    if !writer.numbers.contains_key("root") {
        return Err("there is no rule root".into());
    }
    for (name, body) in &rules {
        let body = writer.item(body, writer.is_regular(body));
        let _ = writeln!(writer.text, "{}: {body}", writer.name(name));
    }
    Ok(format!("start: {}\n{}", writer.name("root"), writer.text))
}

impl<'a> Item<'a> {
    fn rules(&self) -> Vec<&'a str> {
        match self {
            Self::Atom(_) => Vec::new(),
            Self::Rule(name) => vec![name],
            Self::Group(cases) => cases.iter().flatten().flat_map(|(item, _)| item.rules()).collect(),
        }
    }
}

struct Writer<'a> {
    numbers: HashMap<&'a str, usize>,
    is_regular: Vec<bool>,
    text: String,
    runs: usize,
}

impl Writer<'_> {
    fn name(&self, rule: &str) -> String {
        let number = self.numbers[rule];
        format!("{}{number}", if self.is_regular[number] { "T" } else { "r" })
    }

    fn is_regular(&self, item: &Item) -> bool {
        item.rules().iter().all(|rule| self.is_regular[self.numbers[rule]])
    }

    fn item(&mut self, item: &Item, is_in_terminal: bool) -> String {
        match item {
            Item::Atom(atom) => atom.clone(),
            Item::Rule(rule) => self.name(rule),
            Item::Group(cases) => {
                format!("({})", Vec::from_iter(cases.iter().map(|it| self.sequence(it, is_in_terminal))).join(" | "))
            }
        }
    }

    fn sequence(&mut self, items: &[Repeated], is_in_terminal: bool) -> String {
        let runs: Vec<_> = items.chunk_by(|a, b| self.is_regular(&a.0) == self.is_regular(&b.0)).collect();
        let mut text = String::from("\"\"");
        for run in runs {
            let is_regular = self.is_regular(&run[0].0);
            let each = run.iter().map(|(item, times)| self.item(item, is_regular) + &times.replace(' ', ""));
            let mut body = Vec::from_iter(each).join(" ");
            if is_regular && !is_in_terminal {
                self.runs += 1;
                let _ = writeln!(self.text, "RUN{}: {body}", self.runs);
                body = format!("RUN{}", self.runs);
            }
            text += &format!(" {body}");
        }
        text
    }
}

#[derive(Clone, Copy)]
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    /// After any white space and comments.
    fn rest(&mut self) -> &'a str {
        self.0 = self.0.trim_start_matches(|it: char| it.is_whitespace() || it == '\u{feff}');
        while self.0.starts_with('#') {
            self.0 = self.0.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        self.0
    }

    fn eat(&mut self, mark: &str) -> bool {
        self.rest().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    fn split(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.0.split_at(length);
        self.0 = rest;
        taken
    }

    fn name(&mut self) -> Option<&'a str> {
        let length = self.rest().bytes().take_while(|it| it.is_ascii_alphanumeric() || b"-_".contains(it)).count();
        (length > 0).then(|| self.split(length))
    }

    fn at_rule(mut self) -> bool {
        self.name().is_some() && self.eat("::=")
    }

    fn unexpected(mut self) -> String {
        match self.rest() {
            "" => "it ends too soon".into(),
            rest => format!("it cannot be read at {:?}", &rest[..rest.floor_char_boundary(30)]),
        }
    }

    fn alternatives(&mut self, depth: usize) -> Result<Vec<Vec<Repeated<'a>>>, String> {
        if depth > MAX_NESTING {
            return Err(format!("it is nested more than {MAX_NESTING} deep"));
        }
        let mut cases = vec![Vec::new()];
        while !(self.rest().is_empty() || self.0.starts_with(')') || self.at_rule()) {
            if self.eat("|") {
                cases.push(Vec::new());
                continue;
            }
            let item = self.item(depth)?;
            let length = match self.rest().bytes().next() {
                Some(b'*' | b'+' | b'?') => 1,
                Some(b'{') => {
                    let inside = self.0[1..].bytes().take_while(|it| it.is_ascii_digit() || b", ".contains(it)).count();
                    self.0[1 + inside..].starts_with('}').then_some(inside + 2).ok_or_else(|| self.unexpected())?
                }
                _ => 0,
            };
            cases.last_mut().expect("there is a first").push((item, self.split(length)));
        }
        Ok(cases)
    }

    fn item(&mut self, depth: usize) -> Result<Item<'a>, String> {
        if self.eat("(") {
            let cases = self.alternatives(depth + 1)?;
            self.eat(")").then_some(Item::Group(cases)).ok_or_else(|| self.unexpected())
        } else if self.eat("\"") {
            let mut text = String::new();
            while !self.0.starts_with('"') {
                text.push(self.letter()?);
            }
            self.split(1);
            Ok(Item::Atom(serde_json::Value::from(text).to_string()))
        } else if self.eat("[") {
            let mut class = self.split(usize::from(self.0.starts_with('^'))).to_owned();
            while !self.0.starts_with(']') {
                let _ = write!(class, "\\x{{{:x}}}", u32::from(self.letter()?));
                if self.0.starts_with('-') && !self.0.starts_with("-]") {
                    class += self.split(1);
                }
            }
            self.split(1);
            Ok(Item::Atom(format!("/[{class}]/")))
        } else if self.eat(".") {
            Ok(Item::Atom("/(?s:.)/".into()))
        } else {
            self.name().map(Item::Rule).ok_or_else(|| self.unexpected())
        }
    }

    fn letter(&mut self) -> Result<char, String> {
        let before = *self;
        let mut next = || self.0.chars().next().inspect(|it| _ = self.split(it.len_utf8())).ok_or("it ends too soon");
        let digits = match next()? {
            '\\' => match next()? {
                'x' => 2,
                'u' => 4,
                'U' => 8,
                'n' => return Ok('\n'),
                'r' => return Ok('\r'),
                't' => return Ok('\t'),
                letter if letter.is_ascii_punctuation() => return Ok(letter),
                _ => return Err(before.unexpected()),
            },
            letter => return Ok(letter),
        };
        let letter = self.0.get(..digits).and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        letter.inspect(|_| _ = self.split(digits)).ok_or_else(|| before.unexpected())
    }
}
