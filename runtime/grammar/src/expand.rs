//! Writes a outline out as one Lark grammar.

use crate::schema::Rules;
use crate::{Compiler, Flaw, Outline};

/// Each choice of a request carries a copy to its group.
const MAX_LARK_BYTES: usize = 4 << 20;

impl Outline {
    /// Returns a grammar that compiles, and its costliest place. `suspect` hears, before each piece of work, what to
    /// blame if it never ends.
    pub fn write(&self, compiler: &Compiler, suspect: &dyn Fn(Option<usize>, &str)) -> Result<(String, Flaw), Flaw> {
        let mut rules = Rules::new(compiler, suspect);
        self.slots.iter().enumerate().try_for_each(|(index, slot)| rules.add(index, slot))?;
        let (slot, path) = rules.costliest();
        let lark = Compiler::with_prefix(&self.prefix, format!("{}\n{}", self.lark, rules.text()));
        let flaw = |cause| Flaw { slot, path: path.clone(), cause };
        suspect(slot, &path);
        if lark.len() > MAX_LARK_BYTES {
            return Err(flaw(format!("its grammar is over the limit of {} MiB", MAX_LARK_BYTES >> 20)));
        }
        compiler.compile(&lark).and_then(|cursor| cursor.ok_or("no output could match it".into())).map_err(flaw)?;
        Ok((lark, Flaw { slot, path, cause: String::new() }))
    }
}
