//! The memory and CPU limits of this process's control groups, and of all their ancestors.

use std::fs;
use std::path::{Path, PathBuf};

/// Returns the directory of each group that applies `controller` to this process, in cgroup v1 or
/// v2. `root` is the root of the file system.
fn list_directories(root: &Path, controller: &str) -> Vec<PathBuf> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut directories = Vec::new();
    for line in memberships.lines() {
        let [_, controllers, group] = Vec::from_iter(line.splitn(3, ':'))[..] else { continue };
        if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
            let mount_point = root.join("sys/fs/cgroup").join(controllers);
            let groups = Path::new(group.trim_start_matches('/')).ancestors();
            directories.extend(groups.map(|group| mount_point.join(group)));
        }
    }
    directories
}

/// Parses the numbers in a file. The words for "no limit", `max` and `-1`, end the list.
fn read_numbers(directory: &Path, name: &str) -> Vec<u64> {
    let text = fs::read_to_string(directory.join(name)).unwrap_or_default();
    text.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

/// Returns the lowest memory limit in bytes.
pub(super) fn read_memory_limit(root: &Path) -> Option<u64> {
    let read_limits = |directory: PathBuf| {
        ["memory.max", "memory.limit_in_bytes"].map(|name| read_numbers(&directory, name)).concat()
    };
    list_directories(root, "memory").into_iter().flat_map(read_limits).min()
}

/// Returns the lowest CPU quota, in whole CPUs.
pub(super) fn read_cpu_quota(root: &Path) -> Option<usize> {
    let read_quota = |directory: PathBuf| {
        let names = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];
        match names.map(|name| read_numbers(&directory, name)).concat()[..] {
            [quota, period] => quota.checked_div(period).map(|count| count as usize),
            _ => None,
        }
    };
    list_directories(root, "cpu").into_iter().filter_map(read_quota).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_of_ancestors_apply() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/job/memory.max", "4096\n"),
            ("sys/fs/cgroup/job/cpu.max", "800000 100000\n"),
            ("sys/fs/cgroup/memory.max", "8192\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(read_memory_limit(root.path()), Some(4096));
        assert_eq!(read_cpu_quota(root.path()), Some(8));
    }
}
