//! A module as it lies in memory.

use libc::{Elf64_Phdr, c_char};
use std::ffi::CStr;
use std::io::{BufRead, BufReader};
use std::ops::Range;

const NOTE_BUILD_ID: usize = 3;

#[derive(Clone, Copy)]
pub struct Image {
    /// What the loader added to the file's addresses.
    pub bias: usize,
    name: *const c_char,
    headers: *const [Elf64_Phdr],
}

impl Image {
    /// # Safety
    /// The arguments must be the loader's, for a module that stays loaded while this is used.
    pub unsafe fn new(
        bias: usize,
        name: *const c_char,
        headers: *const Elf64_Phdr,
        count: usize,
    ) -> Self {
        Self { bias, name, headers: std::ptr::slice_from_raw_parts(headers, count) }
    }

    /// As it was given to the loader; empty for the program itself.
    pub fn name(&self) -> &[u8] {
        // SAFETY: promised to `new`.
        unsafe { CStr::from_ptr(self.name) }.to_bytes()
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: promised to `new`.
        let headers = unsafe { &*self.headers }.iter();
        headers.filter(move |it| it.p_type == kind && it.p_flags & libc::PF_R != 0).map(|header| {
            let start = self.bias.wrapping_add(header.p_vaddr as usize);
            start..start + header.p_memsz as usize
        })
    }

    /// The size of the module's address range, counted from `bias`.
    pub fn extent(&self) -> usize {
        self.ranges(libc::PT_LOAD).map(|range| range.end.wrapping_sub(self.bias)).max().unwrap_or(0)
    }

    /// The memory from an address to the end of its segment.
    pub fn bytes_from(&self, address: usize) -> Option<&[u8]> {
        let segment = self.ranges(libc::PT_LOAD).find(|segment| segment.contains(&address))?;
        // SAFETY: the loader mapped the whole segment, readable.
        Some(unsafe { std::slice::from_raw_parts(address as *const u8, segment.end - address) })
    }

    pub fn segments(&self, kind: u32) -> impl Iterator<Item = &[u8]> {
        self.ranges(kind).filter_map(|range| self.bytes_from(range.start)?.get(..range.len()))
    }

    /// Empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        fn find(mut notes: &[u8]) -> Option<&[u8]> {
            loop {
                let (name, size, kind) = (word(notes, 0)?, word(notes, 1)?, word(notes, 2)?);
                let start = 12 + name.next_multiple_of(4);
                if kind == NOTE_BUILD_ID && notes.get(12..start)? == b"GNU\0" {
                    return notes.get(start..start + size).filter(|id| id.len() <= 64);
                }
                notes = notes.get(start + size.next_multiple_of(4)..)?;
            }
        }
        self.segments(libc::PT_NOTE).find_map(find).unwrap_or_default()
    }

    /// The absolute path. The kernel knows it where the loader has a relative one, or none.
    pub fn path(&self) -> String {
        let name = String::from_utf8_lossy(self.name());
        let mapped = || mapped_file(self.ranges(libc::PT_LOAD).next()?.start);
        (!name.starts_with('/')).then(mapped).flatten().unwrap_or_else(|| name.into_owned())
    }
}

/// The 32-bit word with this index.
pub fn word(bytes: &[u8], index: usize) -> Option<usize> {
    Some(u32::from_ne_bytes(*bytes.get(index * 4..)?.first_chunk()?) as usize)
}

fn mapped_file(address: usize) -> Option<String> {
    let maps = BufReader::new(std::fs::File::open("/proc/self/maps").ok()?);
    maps.split(b'\n').map_while(Result::ok).find_map(|line| {
        let line = String::from_utf8_lossy(&line);
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let path = line[line.find('/')?..].trim_end_matches(" (deleted)");
        range.contains(&address).then(|| path.to_owned())
    })
}
