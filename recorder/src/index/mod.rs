//! The one pass over a trace, and what it leaves. It judges nothing and opens no binary.

pub mod calls;
pub mod cursor;
pub mod failures;
pub mod gauges;
mod pass;
pub mod phases;
pub mod pool_use;
pub mod progress;
pub mod slots;
pub mod timeline;
pub mod transfers;

pub(crate) struct Index {
    pub slots: slots::Slots,
    /// The ordinals of the devices that the process used.
    pub devices: Vec<u8>,
    pub end: cursor::State,
    pub checkpoints: cursor::Checkpoints,
    pub timeline: timeline::Timeline,
    pub holdings: gpumemtrace_capture::index::holdings::Holdings,
    pub failures: failures::FailureLog,
    pub calls: calls::CallLog,
    pub phases: phases::Phases,
    pub transfers: transfers::TransferLog,
}
