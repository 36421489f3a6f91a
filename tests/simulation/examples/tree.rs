//! Times the prefix tree and the page pool when they are full, at two sizes.

use std::time::{Duration, Instant};

use bulkhead_core::kv::{CacheConfig, CacheLayout, PagePool, Prefix};
use bulkhead_core::{PAGE_TOKENS, Salt};

const PROMPT_TOKENS: u32 = 2048;
const SAMPLES: u32 = 1000;

/// All that the scheduler does with the cache for one prompt.
fn serve(page_pool: &PagePool, number: u32) -> (Duration, u32) {
    let mut random = fastrand::Rng::with_seed(number.into());
    let tokens: Vec<_> = (0..PROMPT_TOKENS).map(|_| random.u32(..50_000)).collect();
    let prefix = Prefix { salt: Salt(0), tokens: &tokens, images: &[] };
    let started = Instant::now();
    page_pool.find(prefix, false);
    let (mut pages, hits, _) = page_pool.admission_mode(prefix, false, PROMPT_TOKENS / PAGE_TOKENS);
    pages.publish(prefix);
    drop(pages);
    (started.elapsed(), hits * PAGE_TOKENS)
}

fn main() {
    println!("| cached tokens | a hit, for each token | a miss that evicts, for each token |\n|---|---|---|");
    for tokens in [2_500_000, 25_000_000] {
        let device_pages = tokens / PAGE_TOKENS;
        let page_pool = PagePool::new(
            CacheConfig {
                layout: CacheLayout::PLAIN,
                device_pages,
                host_pages: 0,
                keeps_prefixes: true,
                writes_through: false,
            },
            0,
        );
        let prompts = tokens / PROMPT_TOKENS;
        (0..prompts).for_each(|number| _ = serve(&page_pool, number));
        let nanoseconds = |numbers: &mut dyn Iterator<Item = u32>, expected_hit| {
            let times =
                numbers.map(|number| serve(&page_pool, number)).inspect(|(_, hit)| assert_eq!(*hit, expected_hit));
            times.map(|(time, _)| time.as_nanos() as f64).sum::<f64>() / f64::from(SAMPLES * PROMPT_TOKENS)
        };
        let hit = nanoseconds(&mut (0..SAMPLES).map(|_| fastrand::u32(..prompts)), PROMPT_TOKENS);
        let miss = nanoseconds(&mut (prompts..prompts + SAMPLES), 0);
        println!("| {tokens} | {hit:.0} ns | {miss:.0} ns |");
    }
}
