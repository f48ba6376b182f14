//! What is known about a process that ended badly.

use crate::model::Model;
use crate::trace::Ended;
use crate::words::percent;
use gpumemtrace_capture::Bytes;
use gpumemtrace_capture::format::Ending;

#[derive(Clone, Debug)]
pub struct Death {
    /// Such as `was killed by SIGKILL`.
    pub how: String,
    /// Whether the last sample of the host's memory was close to a limit.
    pub host_was_full: bool,
    /// What that sample and the signal suggest, as sentences.
    pub evidence: Vec<String>,
}

impl Model {
    /// `None` if the process exited with 0 or still runs.
    pub fn death(&self) -> Option<Death> {
        let ending = self.trace().ending();
        let how = match (self.ended(), ending) {
            (_, Some(Ending::Exited(status @ 1..))) => format!("exited with status {status}"),
            (_, Some(Ending::Signalled(signal))) => {
                format!("was killed by {}", signal_name(signal))
            }
            (Ended::Abrupt, _) => "ended abruptly".to_owned(),
            _ => return None,
        };
        let host = self.host_memory().unwrap_or_default();
        let machine_used = host.machine_total.saturating_sub(host.machine_available);
        let is_near = |used: u64, limit: u64| limit > 0 && used >= limit - limit / 10;
        // A cgroup's figure includes file cache, which gives way, so the resident size must count too.
        let cgroup_used = host.cgroup_used.max(host.resident);
        let cgroup_full = is_near(cgroup_used, host.cgroup_limit);
        let machine_full = is_near(machine_used, host.machine_total);
        let may_be_killed = matches!(ending, None | Some(Ending::Signalled(9)));

        let mut evidence = Vec::new();
        if host.resident > 0 {
            let (used, limit, whose) = match host.cgroup_limit {
                limit @ 1.. if cgroup_full || !machine_full => (cgroup_used, limit, "its cgroup"),
                _ => (machine_used, host.machine_total, "the machine"),
            };
            let mut text = format!("It last had {} of host memory resident", Bytes(host.resident));
            if limit > 0 {
                let share = percent(used, limit);
                text += &format!("; {whose} used {} of {} ({share})", Bytes(used), Bytes(limit));
            }
            evidence.push(text + ".");
        }
        let host_was_full = may_be_killed && (cgroup_full || machine_full);
        let guess = match ending {
            _ if host_was_full => {
                "The host ran out of memory, most likely: look for the kernel's OOM killer in dmesg \
                 or the scheduler's log, and ask for more memory or use fewer workers."
            }
            Some(Ending::Signalled(9 | 15)) => {
                "Such a signal comes from a user, a scheduler's time limit, or a launcher whose other \
                 process failed. A sudden rise in host memory can also escape the samples."
            }
            None => "The signal is not known: `gpumemtrace run` records it.",
            _ => "",
        };
        evidence.extend(Some(guess.to_owned()).filter(|guess| !guess.is_empty()));
        Some(Death { how, host_was_full, evidence })
    }
}

fn signal_name(signal: u8) -> String {
    let name = match i32::from(signal) {
        libc::SIGHUP => "SIGHUP",
        libc::SIGINT => "SIGINT",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGILL => "SIGILL",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGTERM => "SIGTERM",
        libc::SIGXCPU => "SIGXCPU",
        _ => return format!("signal {signal}"),
    };
    name.to_owned()
}
