//! The host's memory: this process's, its cgroup's and the machine's.

use gpumemtrace_capture::Op;
use std::fs;
use std::path::{Path, PathBuf};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// cgroup v1 says "no limit" with a number above this.
const UNLIMITED: u64 = 1 << 62;

pub struct Host {
    /// The usage and limit files of the cgroup with the lowest limit.
    cgroup: Option<(PathBuf, PathBuf)>,
}

impl Host {
    pub fn new() -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { cgroup: tightest_cgroup(Path::new(CGROUP_ROOT), &memberships) }
    }

    pub fn sample(&self) -> Op {
        let [status, machine] =
            ["/proc/self/status", "/proc/meminfo"].map(|path| fs::read(path).unwrap_or_default());
        let (cgroup_used, cgroup_limit) = self.cgroup.as_ref().map_or((0, 0), |(used, limit)| {
            (read_number(used).unwrap_or(0), read_number(limit).unwrap_or(0))
        });
        Op::HostSample {
            resident: kibibyte_field(&status, "VmRSS:"),
            cgroup_used,
            cgroup_limit,
            machine_available: kibibyte_field(&machine, "MemAvailable:"),
            machine_total: kibibyte_field(&machine, "MemTotal:"),
        }
    }
}

/// A scheduler's limit is usually on an ancestor of the process's own cgroup, and in a container
/// on the root of what is mounted.
fn tightest_cgroup(root: &Path, memberships: &str) -> Option<(PathBuf, PathBuf)> {
    let mut candidates = Vec::new();
    for line in memberships.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let (mount, used, limit) = match fields.next()? {
            "" => ("", "memory.current", "memory.max"),
            controllers if controllers.split(',').any(|name| name == "memory") => {
                ("memory", "memory.usage_in_bytes", "memory.limit_in_bytes")
            }
            _ => continue,
        };
        for group in Path::new(fields.next()?.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            if let Some(bytes) = read_number(&folder.join(limit)) {
                candidates.push((bytes, folder.join(used), folder.join(limit)));
            }
        }
    }
    candidates.into_iter().min().map(|(_, used, limit)| (used, limit))
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok().filter(|&bytes| bytes < UNLIMITED)
}

fn kibibyte_field(text: &[u8], name: &str) -> u64 {
    let text = String::from_utf8_lossy(text);
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    value.and_then(|number| number.parse::<u64>().ok()).unwrap_or(0).saturating_mul(1024)
}
