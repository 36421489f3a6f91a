//! Reads the memory limit of a Linux control group, version 1 or 2.

use std::fs;
use std::path::Path;

struct Files {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const V1: Files = Files {
    mount: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_inactive_file", "total_active_file"],
};
const V2: Files =
    Files { mount: "", limit: "memory.max", usage: "memory.current", reclaimable: ["inactive_file", "active_file"] };

/// The least room under any limit from the process's own group up to `root`. `membership` is /proc/self/cgroup.
pub fn memory_headroom(root: &Path, membership: &str) -> Option<u64> {
    let groups = membership.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let files = match controllers {
            "" => &V2,
            _ if controllers.split(',').any(|name| name == "memory") => &V1,
            _ => return None,
        };
        Some((files, Path::new(path.trim_start_matches('/'))))
    });
    groups
        .flat_map(|(files, path)| path.ancestors().map(|group| headroom(&root.join(files.mount).join(group), files)))
        .flatten()
        .min()
}

fn headroom(group: &Path, files: &Files) -> Option<u64> {
    let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    let stat = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
    // The page cache counts as usage, but the kernel gives it up before it kills anything.
    let reclaimable = files.reclaimable.iter().filter_map(|name| field(&stat, name)).sum();
    Some(number(files.limit)?.saturating_sub(number(files.usage)?.saturating_sub(reclaimable)))
}

/// The number after `name` in a file of "name number" lines.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headroom_in(files: &[(&str, &str)], membership: &str) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        memory_headroom(root.path(), membership)
    }

    #[test]
    fn a_parent_group_limits_its_child_and_the_page_cache_is_not_counted() {
        let files = [
            ("a/memory.max", "1000\n"),
            ("a/memory.current", "700\n"),
            ("a/memory.stat", "anon 200\ninactive_file 400\nactive_file 100\n"),
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.current", "10\n"),
        ];
        assert_eq!(headroom_in(&files, "0::/a/b\n"), Some(800));
    }

    #[test]
    fn a_version_1_container_sees_its_own_group_at_the_mount_point() {
        let files = [("memory/memory.limit_in_bytes", "500\n"), ("memory/memory.usage_in_bytes", "100\n")];
        assert_eq!(headroom_in(&files, "5:cpu:/docker/x\n4:memory:/docker/x\n"), Some(400));
    }

    #[test]
    fn no_limit_is_no_figure() {
        assert_eq!(headroom_in(&[("memory.max", "max\n"), ("memory.current", "1\n")], "0::/\n"), None);
    }
}
