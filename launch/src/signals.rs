//! Signals by number, real-time ones included, taken from the queue and never handled.

use libc::{c_int, pid_t};
use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct SignalSet(libc::sigset_t);

impl SignalSet {
    pub fn all() -> Self {
        // SAFETY: a set is plain data, which the call fills.
        unsafe {
            let mut set = zeroed();
            libc::sigfillset(&mut set);
            Self(set)
        }
    }

    pub fn only(signal: c_int) -> Self {
        // SAFETY: all zeros are the empty set.
        unsafe {
            let mut set = zeroed();
            libc::sigaddset(&mut set, signal);
            Self(set)
        }
    }

    pub fn blocked() -> Self {
        // SAFETY: a set is plain data, which the call fills.
        unsafe {
            let mut set = zeroed();
            libc::sigprocmask(libc::SIG_BLOCK, null(), &mut set);
            Self(set)
        }
    }

    pub fn block_only(&self) {
        // SAFETY: the set is valid.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }

    /// Takes one of these signals, which must be blocked, if it comes in time.
    pub fn take(&self, patience: Duration) -> Option<Received> {
        let (tv_sec, tv_nsec) = (patience.as_secs() as _, patience.subsec_nanos().into());
        // SAFETY: the call fills the plain data, whose fields are integers for any kind of signal.
        unsafe {
            let mut info = zeroed();
            let signal =
                libc::sigtimedwait(&self.0, &mut info, &libc::timespec { tv_sec, tv_nsec });
            (signal > 0).then(|| Received {
                signal,
                sender: if info.si_code <= 0 { info.si_pid() } else { 0 },
                value: (info.si_code == libc::SI_QUEUE).then(|| info.si_value()),
            })
        }
    }
}

#[derive(Clone, Copy)]
pub struct Received {
    pub signal: c_int,
    /// 0 for the kernel, and for a process outside our namespace.
    pub sender: pid_t,
    /// What `sigqueue` attached.
    value: Option<libc::sigval>,
}

impl Received {
    pub fn pass_to(self, process: pid_t) {
        match self.value {
            // SAFETY: the kernel only copies the value.
            Some(value) => _ = unsafe { libc::sigqueue(process, self.signal, value) },
            None => send(process, self.signal),
        }
    }
}

pub fn send(process: pid_t, signal: c_int) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(process, signal) };
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: the call fills the plain data, and changes nothing.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn set_ignored(signal: c_int, is_ignored: bool) {
    // SAFETY: neither choice runs any code.
    unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Lets a signal end or stop this process, whether or not it is blocked or ignored.
pub fn suffer(signal: c_int) {
    let mask = SignalSet::blocked();
    set_ignored(signal, false);
    // SAFETY: the set is valid.
    unsafe {
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &SignalSet::only(signal).0, null_mut());
    }
    mask.block_only();
}
