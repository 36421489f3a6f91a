//! Some checkpoints have one tensor for all of a layer's experts. Views of it then stand for each expert's own.

use std::collections::BTreeMap;

use anyhow::ensure;

use super::Tensor;

/// What may follow a fused matrix's name, and what each expert's tensor is then called.
const ENDINGS: [(&str, &str); 5] = [
    ("", "weight"),
    ("_blocks", "weight"),
    ("_scales", "scale"),
    ("_scale_inv", "weight_scale_inv"),
    ("_bias", "bias"),
];

/// Gates and ups are either two halves of the features, or every other one.
pub fn split_experts(tensors: &mut BTreeMap<String, Tensor>, is_interleaved: bool) -> anyhow::Result<()> {
    let stem_of = |name: &String| {
        let stem = name.strip_suffix("_blocks").unwrap_or(name).strip_suffix(".down_proj")?;
        stem.ends_with("experts").then(|| stem.to_owned())
    };
    for stem in Vec::from_iter(tensors.keys().filter_map(stem_of)) {
        let shapes =
            ["gate_up_proj", "down_proj"].map(|part| tensors.get(&format!("{stem}.{part}")).map(|it| &it.shape[..]));
        // Inputs come before outputs if the gates and ups are twice the first dimension of the way down.
        let is_transposed = matches!(shapes, [Some(&[_, inputs, both]), Some(&[_, inner, outputs])] if both == 2 * inner && inputs == outputs);
        for part in ["gate_up_proj", "up_proj", "down_proj"] {
            for (ending, own) in ENDINGS {
                let Some((name, fused)) = tensors.remove_entry(&format!("{stem}.{part}{ending}")) else { continue };
                let is_stack =
                    fused.shape.len() >= 2 && fused.values() > 0 && [8, 16, 32].contains(&fused.dtype.bitsize());
                ensure!(
                    is_stack,
                    "the tensor {name} is {:?} of {:?}, and is not a stack of experts",
                    fused.shape,
                    fused.dtype
                );
                for expert in 0..fused.shape[0] {
                    let slice = fused.slice(expert);
                    let slice = if is_transposed && slice.shape.len() == 2 { slice.transposed() } else { slice };
                    let half = slice.shape[0] / 2;
                    let views = match part {
                        "gate_up_proj" if is_interleaved => {
                            vec![("gate_proj", slice.rows(0, half, 2)), ("up_proj", slice.rows(1, half, 2))]
                        }
                        "gate_up_proj" => {
                            vec![("gate_proj", slice.rows(0, half, 1)), ("up_proj", slice.rows(half, half, 1))]
                        }
                        _ => vec![(part, slice)],
                    };
                    tensors
                        .extend(views.into_iter().map(|(part, view)| (format!("{stem}.{expert}.{part}.{own}"), view)));
                }
            }
        }
    }
    Ok(())
}
