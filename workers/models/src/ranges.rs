//! Refuses numbers of a config.json that make no sense in any family, before anything is sized or computed by them.

use anyhow::ensure;
use serde_json::Value;

/// Of heads, and of a head's size. Models have up to 512 of either.
const MOST_FOR_HEADS: f64 = 4096.0;

/// By how a key ends: which values it may have, and how to say so.
type Rule = (&'static [&'static str], fn(f64) -> bool, &'static str);

const RULES: [Rule; 3] = [
    (&["_eps", "_epsilon", "swiglu_limit", "softcapping"], |it| (0.0..1e30).contains(&it), "0 or more, and finite"),
    (
        &["rope_theta", "rotary_factor", "freq_factor", "routed_scaling_factor"],
        |it| it > 0.0 && it < 1e30,
        "above 0, and finite",
    ),
    (&["_heads", "head_dim"], |it| it <= MOST_FOR_HEADS, "at most 4096"),
];

pub fn check(table: &Value) -> anyhow::Result<()> {
    for (key, value) in table.as_object().into_iter().flatten() {
        if let Some(number) = value.as_f64() {
            for (_, allows, range) in RULES.iter().filter(|(ends, ..)| ends.iter().any(|end| key.ends_with(end))) {
                ensure!(allows(number), "{} is {value}, and must be {range}", key.escape_debug());
            }
        } else if key.starts_with("rope_") || key.ends_with("_attention") {
            check(value)?;
        }
    }
    Ok(())
}
