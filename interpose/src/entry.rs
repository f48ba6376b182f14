//! One hooked entry point, and the macro that makes the table of them.

use crate::driver;
use crate::loader::{self, Address, Cached};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A function of ours.
#[derive(Clone, Copy)]
pub struct Hook(pub *const ());

// SAFETY: it is the address of code.
unsafe impl Sync for Hook {}

/// A program that links to an entry point reaches `export`, which goes on to the next definition,
/// perhaps another interposer's. One that looks it up gets a *stand-in*, which goes on to exactly
/// the function that the look-up found.
pub struct Entry {
    pub name: &'static CStr,
    /// The first CUDA version for which the resolver selects this variant.
    pub since: i32,
    /// Whether stream 0 means the per-thread default stream.
    pub per_thread: bool,
    pub export: Hook,
    stand_ins: [Hook; 2],
    targets: [AtomicPtr<c_void>; 2],
    next: Cached,
}

impl Entry {
    pub const fn new(name: &'static str, since: i32, per_thread: bool, hooks: [Hook; 3]) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("not a C string") };
        let [export, stand_ins @ ..] = hooks;
        let targets = [const { AtomicPtr::new(null_mut()) }; 2];
        Self { name, since, per_thread, export, stand_ins, targets, next: Cached::new() }
    }

    /// Where `export` goes on to. The driver may be outside the global scope, as under Python.
    #[inline]
    pub fn next(&self) -> Address {
        self.next.get_or_find(|| match loader::next(self.name) {
            found if found.is_null() => driver::symbol(self.name),
            found => found,
        })
    }

    /// Where stand-in `index` goes on to.
    #[inline]
    pub fn target(&self, index: usize) -> Address {
        self.targets[index].load(Acquire)
    }

    /// A hook that goes on to `real`, unless both are taken by other functions.
    pub fn stand_in_for(&self, real: Address) -> Option<Address> {
        self.targets.iter().zip(self.stand_ins).find_map(|(target, hook)| {
            let taken_by = target.compare_exchange(null_mut(), real, AcqRel, Acquire).err();
            taken_by.is_none_or(|other| other == real).then_some(hook.0 as Address)
        })
    }

    pub fn is_ours(&self, address: Address) -> bool {
        self.stand_ins.iter().chain([&self.export]).any(|hook| hook.0 as Address == address)
    }
}

/// Defines the three hooks of one name. They share `body`, which is in scope.
macro_rules! define_hooks {
    ($name:ident ($($argument:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            body(Api::$name, Api::$name.entry().next(), $($argument),*)
        }

        pub mod $name {
            use super::*;

            unsafe extern "C" fn stand_in<const INDEX: usize>($($argument: $type),*) -> Status {
                body(Api::$name, Api::$name.entry().target(INDEX), $($argument),*)
            }

            pub const HOOKS: [Hook; 3] =
                [Hook($name as _), Hook(stand_in::<0> as _), Hook(stand_in::<1> as _)];
        }
    };
}

/// Defines a row's `body`, which runs its handler around the real function.
macro_rules! define_body {
    ($call:ident ($($argument:ident: $type:ty),*) $($kind:ident)? => $handler:expr $(, $when:ident => $detour:expr)?) => {
        #[inline(never)]
        #[allow(clippy::too_many_arguments)]
        fn body(api: Api, real: $crate::loader::Address, $($argument: $type),*) -> Status {
            if real.is_null() {
                return NOT_FOUND;
            }
            type Real = unsafe extern "C" fn($($type),*) -> Status;
            // SAFETY: `real` is this row's function, and gets the program's own arguments.
            let forward = || unsafe {
                std::mem::transmute::<$crate::loader::Address, Real>(real)($($argument),*)
            };
            let forward = $crate::entry::reroute!((api, forward) $call $($when => $detour)?);
            $crate::entry::run_handler!($($kind)? (api, forward) $call => $handler)
        }
    };
}

/// What a row's handler takes for the real function.
macro_rules! reroute {
    (($api:ident, $real:ident) $call:ident) => {
        $crate::entry::reroute!(($api, $real) $call pool => $call.forward())
    };
    (($api:ident, $real:ident) $call:ident pool => $detour:expr) => {{
        let (pooling, real) = ($crate::pooling::for_program(), &$real);
        move || match pooling {
            None => real(),
            Some(pooling) => {
                let $call = &$crate::pooling::Rerouted { pooling, real, per_thread: $api.entry().per_thread };
                $detour
            }
        }
    }};
    (($api:ident, $real:ident) $call:ident always => $detour:expr) => {{
        let $call = &$real;
        move || $detour
    }};
}

macro_rules! run_handler {
    (($api:ident, $forward:ident) $call:ident => $handler:expr) => {
        $crate::call::dispatch($api, &$forward, &|$call| $handler)
    };
    (untraced ($api:ident, $forward:ident) $call:ident => $handler:expr) => {{
        let (_, $call) = ($api, $forward);
        $handler
    }};
}

/// Makes `Api`, `ENTRIES` and every hook from rows of the form
/// `export / per_thread_twin @ first_version (parameters) => handler;`.
///
/// A handler gets a [`Call`](crate::call::Call) under the name given first. In a row marked
/// `untraced` it gets only a closure that calls the real function.
///
/// `, pool => detour` after the handler takes the real function's place while the pool is on, and
/// gets a [`Rerouted`](crate::pooling::Rerouted). `, always => detour` does so in any case.
macro_rules! hook_table {
    (|$call:ident| $(
        $name:ident $(/ $twin:ident)? @ $since:literal $parameters:tt $($kind:ident)? => $handler:expr
            $(, $when:ident => $detour:expr)?;
    )*) => {
        /// An entry point. Its number is its index in `ENTRIES`, plus one.
        #[derive(Clone, Copy)]
        #[repr(u16)]
        pub enum Api {
            /// Not a driver call.
            None,
            $($name, $($twin,)?)*
        }

        pub static ENTRIES: [Entry; [$($since, $(Api::$twin as i32,)?)*].len()] = [$(
            Entry::new(concat!(stringify!($name), "\0"), $since, false, $name::$name::HOOKS),
            $(Entry::new(concat!(stringify!($twin), "\0"), $since, true, $name::$twin::HOOKS),)?
        )*];

        impl Api {
            #[inline]
            pub fn entry(self) -> &'static Entry {
                &ENTRIES[self as usize - 1]
            }
        }

        $(mod $name {
            use super::*;

            $crate::entry::define_body!($call $parameters $($kind)? => $handler $(, $when => $detour)?);
            $crate::entry::define_hooks!($name $parameters);
            $($crate::entry::define_hooks!($twin $parameters);)?
        })*
    };
}

pub(crate) use {define_body, define_hooks, hook_table, reroute, run_handler};
