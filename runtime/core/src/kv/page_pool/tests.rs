use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::PAGE_TOKENS;
use crate::Salt;
use crate::protocol::Command;

const PAGE: usize = PAGE_TOKENS as usize;

/// Few different pages, so that prefixes are often shared.
fn random_prompt(random: &mut fastrand::Rng) -> (Salt, Vec<u32>) {
    (Salt(random.u64(..2)), (0..random.usize(1..6)).flat_map(|_| [random.u32(..2); PAGE]).collect())
}

/// With room for only so many pages, and no host, it is a plain list of prefixes from the oldest to the newest.
#[test]
fn the_cache_finds_exactly_what_a_naive_list_would() {
    for seed in 0..50 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let device_pages = random.u32(5..40);
        let page_pool = PagePool::new(
            CacheConfig {
                layout: CacheLayout::PLAIN,
                device_pages,
                host_pages: 0,
                keeps_prefixes: true,
                writes_through: true,
            },
            0,
        );
        let mut list = Vec::<(Salt, Vec<u32>)>::new();
        for _ in 0..300 {
            let (salt, tokens) = random_prompt(random);
            let own: Vec<_> = (1..=tokens.len() / PAGE).map(|pages| (salt, tokens[..pages * PAGE].to_vec())).collect();
            let prefix = Prefix { salt, tokens: &tokens, images: &[] };
            let (mut pages, hits, _) = page_pool.admission_mode(prefix, false, own.len() as u32);
            assert_eq!(hits as usize, own.iter().take_while(|prefix| list.contains(prefix)).count());
            assert!(pages.publish(prefix).is_none());
            drop(pages);
            list.retain(|prefix| !own.contains(prefix));
            list.extend(own.into_iter().rev());
            list.drain(..list.len().saturating_sub(device_pages as usize));
            assert_eq!((page_pool.usage().cached as usize, page_pool.usage().used), (list.len(), 0));
        }
    }
}

/// The model is what each page and each slot really holds.
#[test]
fn whatever_is_found_on_either_tier_holds_its_own_prefix_through_copies_flushes_and_crashes() {
    let mut loaded = 0;
    for seed in 0..200 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let device_pages = random.u32(6..20);
        let host_pages = random.u32(1..40);
        let mut page_pool = PagePool::new(
            CacheConfig {
                layout: CacheLayout::PLAIN,
                device_pages,
                host_pages,
                keeps_prefixes: true,
                writes_through: random.bool(),
            },
            0,
        );
        let mut device = BTreeMap::<PageId, _>::new();
        let mut host = BTreeMap::<u32, _>::new();
        let mut held = Vec::<Pages>::new();
        let mut stores = Vec::<Swap>::new();
        let pairs = |swap: &Swap| match swap.command(0) {
            Command::Copy { pages, slots, .. } => pages.into_iter().zip(slots),
            _ => unreachable!(),
        };
        for _ in 0..300 {
            let mut started = None;
            match (random.u8(..40), random.choice(0..held.len()), random.choice(0..stores.len())) {
                (0, ..) => page_pool.flush(),
                (1, ..) => {
                    page_pool = page_pool.successor();
                    (held, stores, device) = Default::default();
                }
                (2..14, Some(index), _) => drop(held.swap_remove(index)),
                (14..24, _, Some(index)) => {
                    host.extend(pairs(&stores[index]).map(|(page, slot)| (slot, Clone::clone(&device[&page]))));
                    stores.swap_remove(index).complete();
                }
                (24..28, ..) => started = page_pool.write_back(random.u32(..8)),
                _ => {
                    let (salt, tokens) = random_prompt(random);
                    let prefix = Prefix { salt, tokens: &tokens, images: &[] };
                    let count = (tokens.len() / PAGE) as u32;
                    let found = page_pool.find(prefix, false);
                    if count - found.held > page_pool.usage().available {
                        continue;
                    }
                    let (mut pages, hits, load) = page_pool.admission_mode(prefix, false, count);
                    device.extend(load.iter().flat_map(pairs).map(|(page, slot)| (page, Clone::clone(&host[&slot]))));
                    load.into_iter().for_each(Swap::complete);
                    loaded += found.pages - found.on_device;
                    for (index, page) in pages.ids().iter().enumerate() {
                        let own = (salt, tokens[..(index + 1) * PAGE].to_vec());
                        let before = device.insert(*page, own.clone());
                        assert!(index >= hits as usize || before == Some(own), "seed {seed}");
                    }
                    assert_eq!(hits, found.pages);
                    started = pages.publish(prefix);
                    held.push(pages);
                }
            }
            // A slot is garbage from the moment that a copy to it starts.
            started.iter().flat_map(pairs).for_each(|(_, slot)| _ = host.remove(&slot));
            stores.extend(started);
            let in_use = held.iter().flat_map(|pages| pages.ids().to_vec());
            let in_use: BTreeSet<_> = in_use.chain(stores.iter().flat_map(pairs).map(|pair| pair.0)).collect();
            assert!(page_pool.audit() && page_pool.usage().used as usize == in_use.len(), "seed {seed}");
        }
    }
    assert!(loaded > 1000, "{loaded}");
}

#[test]
fn only_free_pages_that_were_used_are_rested() {
    let page_pool = PagePool::new(
        CacheConfig {
            layout: CacheLayout::PLAIN,
            device_pages: 9,
            host_pages: 0,
            keeps_prefixes: true,
            writes_through: false,
        },
        0,
    );
    let prefix = Prefix { salt: Salt(0), tokens: &[7; PAGE], images: &[] };
    page_pool.admission_mode(prefix, false, 3).0.publish(prefix);
    assert_eq!(page_pool.release_memory(), [PageId(1), PageId(2)]);
    assert!(!page_pool.needs_rest());
    page_pool.flush();
    assert_eq!(page_pool.release_memory(), [PageId(0)]);
}
