//! NVTX's marks and ranges, as phases. Another tool that is attached gets every call unchanged.

use super::handles::{self, Handles};
use super::{MAX_NAME_LENGTH, PhaseKey, narrow};
use crate::loader::{Address, Cached};
use std::ffi::{c_int, c_uint};
use std::mem::transmute;

pub type TableSource = unsafe extern "C" fn(table: u32) -> *const CallbacksTable;
pub type Initializer = unsafe extern "C" fn(TableSource) -> c_int;
/// Each of NVTX's functions takes at most two words and returns at most one.
type Function = unsafe extern "C" fn(u64, u64) -> u64;

#[repr(C)]
pub struct CallbacksTable {
    size: usize,
    functions: unsafe extern "C" fn(module: c_uint, *mut *const *mut Address, *mut c_uint) -> c_int,
}

#[repr(C)]
struct EventAttributes {
    colour_and_payload: [u64; 4],
    message_type: i32,
    message: u64,
}

const CALLBACKS_TABLE: u32 = 1;
const CORE: c_uint = 1;
/// The module whose functions take a domain first.
const DOMAINS: c_uint = 5;
/// What a push or pop returns when no tool counts the depth.
const NO_DEPTH: u64 = -2i64 as u64;
/// These libraries mark each of their own calls, which says nothing of the program's phases.
const MUTED_DOMAINS: [&str; 8] =
    ["nccl", "cccl", "cublas", "cudnn", "cufft", "cufile", "librmm", XLA_DOMAIN];
/// Given a handle for this domain, XLA stops annotating for its own profiler.
const XLA_DOMAIN: &str = "tsl";

#[derive(Clone, Copy, PartialEq)]
enum NvtxAction {
    Mark,
    Start,
    End,
    Push,
    Pop,
    RegisterString,
    CreateDomain,
}

/// How a function is given its text.
#[derive(Clone, Copy)]
enum Text {
    Absent,
    Narrow,
    Wide,
    Attributes,
}

struct NvtxSlot {
    module: c_uint,
    index: usize,
    action: NvtxAction,
    text: Text,
    hook: Function,
    other_tool: Cached,
}

macro_rules! slots {
    ($($module:ident $index:literal $action:ident $text:ident,)*) => {[$({
        unsafe extern "C" fn hook(first: u64, second: u64) -> u64 {
            let slot = SLOTS.iter().find(|slot| (slot.module, slot.index) == ($module, $index));
            // SAFETY: NVTX passes the arguments of the function in this slot.
            slot.map_or(0, |slot| unsafe { slot.call(first, second) })
        }
        let (action, text) = (NvtxAction::$action, Text::$text);
        NvtxSlot { module: $module, index: $index, action, text, hook, other_tool: Cached::new() }
    },)*]};
}

static SLOTS: [NvtxSlot; 20] = slots![
    CORE 1 Mark Attributes,
    CORE 2 Mark Narrow,
    CORE 3 Mark Wide,
    CORE 4 Start Attributes,
    CORE 5 Start Narrow,
    CORE 6 Start Wide,
    CORE 7 End Absent,
    CORE 8 Push Attributes,
    CORE 9 Push Narrow,
    CORE 10 Push Wide,
    CORE 11 Pop Absent,
    DOMAINS 1 Mark Attributes,
    DOMAINS 2 Start Attributes,
    DOMAINS 3 End Absent,
    DOMAINS 4 Push Attributes,
    DOMAINS 5 Pop Absent,
    DOMAINS 10 RegisterString Narrow,
    DOMAINS 11 RegisterString Wide,
    DOMAINS 12 CreateDomain Narrow,
    DOMAINS 13 CreateDomain Wide,
];

static STRINGS: Handles = Handles::new();
static MUTED: Handles = Handles::new();

/// Puts our hooks into one library's copy of NVTX, after `other_tool` has put in its own.
///
/// # Safety
/// `tables` must be the function that NVTX passes to an [`Initializer`].
pub unsafe fn attach(tables: TableSource, other_tool: Option<Initializer>) -> c_int {
    // SAFETY: the places are NVTX's function pointers, which a tool is meant to set here.
    unsafe {
        let places = SLOTS.iter().filter_map(|slot| Some((slot, slot.place(tables)?)));
        let before: Vec<_> = places.map(|(slot, place)| (slot, place, *place)).collect();
        if other_tool.is_some_and(|initialize| initialize(tables) == 0) {
            // NVTX then unloads that tool and clears the table, as it would without us.
            return 0;
        }
        for (slot, place, unset) in before {
            if *place != unset {
                slot.other_tool.get_or_find(|| *place);
            }
            *place = slot.hook as Address;
        }
    }
    1
}

impl NvtxSlot {
    unsafe fn place(&self, tables: TableSource) -> Option<*mut Address> {
        let (mut places, mut count) = (std::ptr::null(), 0);
        // SAFETY: the table is NVTX's, and has at least `count` places.
        unsafe {
            let functions = tables(CALLBACKS_TABLE).as_ref()?.functions;
            let found = functions(self.module, &mut places, &mut count) != 0;
            (found && self.index < count as usize).then(|| *places.add(self.index))
        }
        .filter(|place| !place.is_null())
    }

    unsafe fn call(&self, first: u64, second: u64) -> u64 {
        // SAFETY: the address is null, or the other tool's function for these same arguments.
        let theirs = unsafe {
            transmute::<Address, Option<Function>>(self.other_tool.get()).map(|f| f(first, second))
        };
        let has_domain = self.module == DOMAINS && self.action != NvtxAction::CreateDomain;
        let (domain, argument) = if has_domain { (first, second) } else { (0, first) };
        let is_muted = domain != 0 && MUTED.get(domain).is_some();
        // SAFETY: the slot says what kind of text the argument is.
        let text = || unsafe { self.text.read(argument) };
        let result = theirs.unwrap_or_else(|| match self.action {
            NvtxAction::Start => super::new_id(),
            NvtxAction::CreateDomain if text().eq_ignore_ascii_case(XLA_DOMAIN) => 0,
            NvtxAction::CreateDomain | NvtxAction::RegisterString => handles::hash(text()) | 1,
            _ => NO_DEPTH,
        });
        match self.action {
            _ if is_muted => {}
            NvtxAction::Mark => super::mark(&text()),
            NvtxAction::Start => super::begin(PhaseKey::Range(result), &text()),
            NvtxAction::End => super::end(PhaseKey::Range(argument)),
            NvtxAction::Push => super::begin(PhaseKey::Stack(domain), &text()),
            NvtxAction::Pop => super::end(PhaseKey::Stack(domain)),
            NvtxAction::RegisterString => STRINGS.insert(result, &text()),
            NvtxAction::CreateDomain => {
                let name = text().to_ascii_lowercase();
                if MUTED_DOMAINS.iter().any(|muted| name.starts_with(muted)) {
                    MUTED.insert(result, &name);
                }
            }
        }
        result
    }
}

impl Text {
    unsafe fn read(self, argument: u64) -> String {
        const UNNAMED: &str = "[unnamed]";
        // SAFETY: an argument that is not null points to what `self` says.
        unsafe {
            match self {
                _ if argument == 0 => UNNAMED.to_owned(),
                Self::Absent => UNNAMED.to_owned(),
                Self::Narrow => narrow(argument as *const _),
                Self::Wide => (0..MAX_NAME_LENGTH)
                    .map(|index| *(argument as *const u32).add(index))
                    .take_while(|&code| code != 0)
                    .map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
                    .collect(),
                Self::Attributes => {
                    let attributes = &*(argument as *const EventAttributes);
                    match attributes.message_type {
                        1 => Self::Narrow.read(attributes.message),
                        2 => Self::Wide.read(attributes.message),
                        3 => STRINGS.get(attributes.message).unwrap_or(UNNAMED).to_owned(),
                        _ => UNNAMED.to_owned(),
                    }
                }
            }
        }
    }
}
