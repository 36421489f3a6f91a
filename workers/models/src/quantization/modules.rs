//! Sets of modules, as quantizers list them.

use std::collections::HashSet;

use anyhow::Context;
use fancy_regex::Regex;

/// What stands for `model.` in the checkpoints of one family or another.
const PREFIXES: [&str; 4] = ["model.", "model.language_model.", "language_model.model.", "backbone."];

/// A pattern is some whole parts of a name, with `*` for anything, or else `re:` and a regular expression.
#[derive(Default)]
pub struct Modules {
    /// There may be one for each expert of each layer.
    literals: HashSet<String>,
    patterns: Vec<Regex>,
}

impl Modules {
    pub fn new(patterns: impl IntoIterator<Item = String>) -> anyhow::Result<Self> {
        let mut own = Self::default();
        let mut globs = Vec::new();
        for pattern in patterns {
            if let Some(expression) = pattern.strip_prefix("re:") {
                let compiled = Regex::new(&format!("^(?:{expression})"));
                own.patterns.push(compiled.with_context(|| format!("{pattern:?} is not a regular expression"))?);
            } else if pattern.contains('*') {
                globs.push(fancy_regex::escape(&pattern).replace(r"\*", ".*"));
            } else {
                own.literals.insert(pattern);
            }
        }
        if !globs.is_empty() {
            own.patterns.push(Regex::new(&format!(r"(?:^|\.)(?:{})(?:\.|$)", globs.join("|")))?);
        }
        Ok(own)
    }

    pub fn contains(&self, module: &str) -> bool {
        match module.strip_prefix(PREFIXES[0]) {
            Some(rest) => PREFIXES.iter().any(|prefix| self.has_spelling(&format!("{prefix}{rest}"))),
            None => self.has_spelling(module) || self.has_spelling(&format!("language_model.{module}")),
        }
    }

    fn has_spelling(&self, name: &str) -> bool {
        let dots = || name.match_indices('.').map(|(at, _)| at);
        let mut parts = dots().flat_map(|at| [&name[..at], &name[at + 1..]]).chain([name]);
        parts.any(|part| self.literals.contains(part))
            || dots().zip(dots().skip(1)).any(|(start, end)| self.literals.contains(&name[start + 1..end]))
            || self.patterns.iter().any(|pattern| pattern.is_match(name).unwrap_or(false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_quantizers_patterns_name_the_modules_that_it_means() {
        let module = "model.layers.12.mlp.shared_expert.gate_proj";
        for (pattern, is_meant) in [
            ("model.language_model.layers.12.mlp.shared_expert*", true),
            ("backbone.layers.12", true),
            ("*.mlp.shared_expert.*", true),
            ("shared_expert", true),
            (r"re:.*mlp\.(?!experts).*_proj$", true),
            ("model.layers.1", false),
            ("model.layers.1.*", false),
            ("gate", false),
            (r"re:.*mlp\.(gate|up)_proj.*", false),
        ] {
            assert_eq!(Modules::new([pattern.into()]).unwrap().contains(module), is_meant, "{pattern}");
        }
    }
}
