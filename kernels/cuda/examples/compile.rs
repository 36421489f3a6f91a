//! Compiles every kernel with NVRTC, which needs no card, and prints the assembler's reports: `compile 90 227 64 128 fp8`.

use std::error::Error;

use bulkhead_cuda::Card;
use bulkhead_ops::Encoding;

fn main() -> Result<(), Box<dyn Error>> {
    let (numbers, names): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it.starts_with(char::is_numeric));
    let numbers = numbers.iter().map(|number| number.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [architecture, shared_kib, ref head_sizes @ ..] = numbers[..] else {
        return Err("usage: compile ARCHITECTURE SHARED_KIB [HEAD_SIZE...] [ENCODING...]".into());
    };
    let mut encodings = Vec::from(Encoding::STORED);
    encodings.retain(|encoding| names.is_empty() || names.contains(&encoding.to_string()));
    let card = Card { architecture: architecture as u32, shared_bytes: shared_kib << 10, ..Card::default() };
    for unit in bulkhead_cuda::catalogue(&card, head_sizes, &encodings) {
        let (_, report) = unit.compile(card.architecture).map_err(|error| format!("{unit}: {error}"))?;
        println!("# {unit}, {} bytes of dynamic shared memory\n{report}", unit.shared_bytes);
    }
    Ok(())
}
