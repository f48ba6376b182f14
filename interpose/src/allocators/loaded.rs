//! A loaded library, seen through its file: its symbols, and the pointers by which it calls.

use crate::loader::Address;
use crate::threads::lock;
use object::NativeEndian as Native;
use object::elf::{self, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym};
use std::ffi::{CStr, CString, OsStr, c_int};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

type Header = FileHeader64<Native>;

/// The start of a file has its headers and its build id.
const IDENTIFYING_BYTES: usize = 1024;

/// The path of each loaded module. The program's own is empty.
pub fn paths() -> Vec<CString> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, paths: Address) -> c_int {
        // SAFETY: the loader passes a valid entry, whose name is null or a C string, and `paths`
        // is the list below.
        unsafe {
            let name = Some((*info).dlpi_name).filter(|name| !name.is_null());
            (*paths.cast::<Vec<CString>>()).extend(name.map(|name| CStr::from_ptr(name).into()));
        }
        0
    }

    let mut paths: Vec<CString> = Vec::new();
    // SAFETY: `visit` only reads the entries, and `paths` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    paths
}

/// Mapped, so that only the pages that are read take memory. JAX's has 400 MB.
pub struct ModuleFile(Address, usize);

impl ModuleFile {
    pub fn open(path: &CStr) -> Option<Self> {
        let path = if path.is_empty() { c"/proc/self/exe" } else { path };
        let file = File::open(OsStr::from_bytes(path.to_bytes())).ok()?;
        let (size, descriptor) = (file.metadata().ok()?.len() as usize, file.as_raw_fd());
        // SAFETY: this makes a new mapping, and replaces none.
        let start = unsafe {
            libc::mmap(null_mut(), size, libc::PROT_READ, libc::MAP_PRIVATE, descriptor, 0)
        };
        (start != libc::MAP_FAILED).then(|| Self(start, size))
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is readable, this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.0.cast(), self.1) }
    }

    fn sections(&self) -> SectionTable<'_, Header> {
        let header = Header::parse(self.bytes());
        header.and_then(|it| it.sections(Native, self.bytes())).unwrap_or_default()
    }

    fn segments(&self) -> &[ProgramHeader64<Native>] {
        let header = Header::parse(self.bytes());
        header.and_then(|it| it.program_headers(Native, self.bytes())).unwrap_or_default()
    }

    /// Whether it links to a library whose name begins so.
    pub fn needs(&self, library: &[u8]) -> bool {
        let sections = self.sections();
        let Ok(Some((entries, names))) = sections.dynamic(Native, self.bytes()) else {
            return false;
        };
        let names = sections.strings(Native, self.bytes(), names).unwrap_or_default();
        let mut needed = entries.iter().filter(|it| it.d_tag(Native) == elf::DT_NEEDED);
        needed.any(|it| it.string(Native, names).is_ok_and(|name| name.starts_with(library)))
    }
}

impl Drop for ModuleFile {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        unsafe { libc::munmap(self.0, self.1) };
    }
}

/// A module that is fully loaded, and stays so.
pub struct PinnedModule {
    file: ModuleFile,
    /// What the loader added to the file's addresses.
    bias: usize,
}

#[derive(Clone, Copy)]
pub enum SymbolTable {
    Exported,
    /// Empty if the file was stripped.
    Full,
}

impl PinnedModule {
    /// `None` if its file is gone, or was replaced since.
    pub fn open(path: &CStr) -> Option<Self> {
        let file = ModuleFile::open(path)?;
        let (name, mut map) =
            (if path.is_empty() { null() } else { path.as_ptr() }, null::<usize>());
        // SAFETY: the name is null or a C string. This waits for a load that is under way, and the
        // handle is never closed. The loader's entry for a module begins with its bias.
        let bias = unsafe {
            let handle = libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null()
                || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) != 0
            {
                libc::dlerror();
                return None;
            }
            *map
        };
        let module = Self { file, bias };
        module.matches_its_file().then_some(module)
    }

    fn matches_its_file(&self) -> bool {
        let start = self.ranges(elf::PT_LOAD, elf::PF_R).next().map_or(0, |range| range.start);
        // SAFETY: `dladdr` takes any address. Where it finds a module that begins there, that
        // module's first page is mapped, and readable as it holds the headers.
        let loaded = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(start as Address, &mut info) != 0 && info.dli_fbase as usize == start)
                .then(|| std::slice::from_raw_parts(start as *const u8, IDENTIFYING_BYTES))
        };
        loaded.is_some_and(|loaded| self.file.bytes().starts_with(loaded))
    }

    fn ranges(
        &self,
        kind: elf::ProgramType,
        flag: elf::ProgramFlags,
    ) -> impl Iterator<Item = Range<usize>> {
        let segments = self.file.segments().iter();
        segments
            .filter(move |it| it.p_type(Native) == kind && it.p_flags(Native).contains(flag))
            .map(|it| {
                let start = self.bias.wrapping_add(it.p_vaddr(Native) as usize);
                start..start + it.p_memsz(Native) as usize
            })
    }

    /// The name and place in memory of each defined symbol whose place is wanted. The names of the
    /// others are not read: they can be most of the file.
    pub fn symbols(
        &self,
        table: SymbolTable,
        is_wanted: impl Fn(&Range<usize>) -> bool,
    ) -> impl Iterator<Item = (&str, Range<usize>)> {
        let kind = if let SymbolTable::Full = table { elf::SHT_SYMTAB } else { elf::SHT_DYNSYM };
        let table =
            self.file.sections().symbols(Native, self.file.bytes(), kind).unwrap_or_default();
        let is_defined = |symbol: &&Sym64<Native>| !symbol.is_undefined(Native);
        table.symbols().iter().filter(is_defined).filter_map(move |symbol| {
            let start = self.bias.wrapping_add(symbol.st_value(Native) as usize);
            let place = Some(start..start + symbol.st_size(Native) as usize).filter(&is_wanted)?;
            Some((str::from_utf8(table.symbol_name(Native, symbol).ok()?).ok()?, place))
        })
    }

    /// Where the loader puts the address of a named symbol, with that name.
    pub fn imports(&self) -> impl Iterator<Item = (&str, usize)> {
        let (sections, bytes) = (self.file.sections(), self.file.bytes());
        let table = sections.symbols(Native, bytes, elf::SHT_DYNSYM).unwrap_or_default();
        let lists = sections.iter().filter_map(move |section| section.rela(Native, bytes).ok()?);
        let lists = lists.filter(move |(_, symbols)| *symbols == table.section());
        lists.flat_map(|(list, _)| list).filter_map(move |relocation| {
            let symbol = table.symbols().get(relocation.r_sym(Native, false) as usize)?;
            let name = str::from_utf8(table.symbol_name(Native, symbol).ok()?).ok()?;
            Some((name, self.bias.wrapping_add(relocation.r_offset.get(Native) as usize)))
        })
    }

    /// Where its pointers can be.
    pub fn data(&self) -> Vec<Range<usize>> {
        self.ranges(elf::PT_LOAD, elf::PF_W).collect()
    }

    fn word(&self, address: usize) -> Option<&AtomicUsize> {
        const SIZE: usize = size_of::<usize>();
        let holds = |data: &Range<usize>| data.start <= address && address + SIZE <= data.end;
        // SAFETY: the word is aligned, and in a segment that stays mapped.
        (address.is_multiple_of(SIZE) && self.data().iter().any(holds))
            .then(|| unsafe { AtomicUsize::from_ptr(address as *mut usize) })
    }

    pub fn pointer_at(&self, address: usize) -> Option<usize> {
        Some(self.word(address)?.load(Acquire))
    }

    /// False if the system will not let that page be written.
    ///
    /// # Safety
    /// `function` must be able to stand in for the function whose pointer is at `address`.
    pub unsafe fn redirect(&self, address: usize, function: usize) -> bool {
        static UNPROTECTING: Mutex<()> = Mutex::new(());
        let Some(word) = self.word(address) else { return false };
        // SAFETY: it only reads a constant.
        let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = address - address % size;
        // The loader protects the pages that end within this segment.
        let mut protected = self.ranges(elf::PT_GNU_RELRO, elf::PF_R);
        let is_protected = protected.any(|it| it.start < page + size && page + size <= it.end);
        // SAFETY: the page is this module's data, and ends up as it was.
        let allow =
            |access| !is_protected || unsafe { libc::mprotect(page as Address, size, access) } == 0;
        let _one_at_a_time = lock(&UNPROTECTING);
        let is_writable = allow(libc::PROT_READ | libc::PROT_WRITE);
        if is_writable {
            word.store(function, Release);
            allow(libc::PROT_READ);
        }
        is_writable
    }
}
