//! Arguments that are JSON already. All that is needed is to find their end.

#[derive(Debug, Default)]
pub struct Reader {
    depth: u32,
    is_in_string: bool,
    is_escaped: bool,
}

impl Reader {
    /// Returns whether that was their last letter.
    pub fn take(&mut self, letter: char, json: &mut String) -> bool {
        if self.depth > 0 || !letter.is_whitespace() {
            json.push(letter);
        }
        let is_escaped = std::mem::take(&mut self.is_escaped);
        match (letter, self.is_in_string) {
            ('}' | ']', false) if self.depth <= 1 => return true,
            ('}' | ']', false) => self.depth -= 1,
            ('{' | '[', false) => self.depth += 1,
            ('"', _) if !is_escaped => self.is_in_string = !self.is_in_string,
            ('\\', true) => self.is_escaped = !is_escaped,
            _ => {}
        }
        false
    }
}
