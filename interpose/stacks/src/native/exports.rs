//! A loaded module's dynamic symbols, by name and by address.

use super::image::{Image, word};
use libc::Elf64_Sym;
use std::ffi::CStr;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

pub struct Exports<'a> {
    image: &'a Image,
    symbols: &'a [u8],
    names: &'a [u8],
    gnu_hash: Option<GnuHash<'a>>,
    old_hash: Option<&'a [u8]>,
}

/// Symbols from `first` on are grouped by bucket; an odd word in `chains` ends a group.
struct GnuHash<'a> {
    first: usize,
    buckets: &'a [u8],
    chains: &'a [u8],
}

impl<'a> GnuHash<'a> {
    fn new(table: &'a [u8]) -> Option<Self> {
        let after_filter = table.get(16 + word(table, 2)? * 8..)?;
        let (buckets, chains) = after_filter.split_at_checked(word(table, 0)? * 4)?;
        (!buckets.is_empty()).then_some(Self { first: word(table, 1)?, buckets, chains })
    }

    fn group(&self, start: usize) -> Option<std::ops::Range<usize>> {
        let from = start.checked_sub(self.first).filter(|_| start > 0)?;
        let length = (from..).map_while(|at| word(self.chains, at)).position(|it| it & 1 == 1)?;
        Some(start..start + length + 1)
    }
}

impl<'a> Exports<'a> {
    pub fn new(image: &'a Image) -> Option<Self> {
        let dynamic = image.segments(libc::PT_DYNAMIC).next()?.as_chunks::<8>().0;
        let table = |tag| {
            let entries = dynamic.as_chunks().0.iter().map(|pair| pair.map(usize::from_ne_bytes));
            let [_, address] = entries.take_while(|[it, _]| *it != 0).find(|[it, _]| *it == tag)?;
            // The loader relocates these entries only where the segment is writable.
            image.bytes_from(address).or_else(|| image.bytes_from(address.wrapping_add(image.bias)))
        };
        Some(Self {
            image,
            symbols: table(DT_SYMTAB)?,
            names: table(DT_STRTAB)?,
            gnu_hash: table(DT_GNU_HASH).and_then(GnuHash::new),
            old_hash: table(DT_HASH),
        })
    }

    fn count(&self) -> Option<usize> {
        let Some(hash) = &self.gnu_hash else { return word(self.old_hash?, 1) };
        Some(hash.group((0..).map_while(|at| word(hash.buckets, at)).max()?)?.end)
    }

    /// The symbol with this index, if it is a function that the module defines.
    fn function(&self, index: usize) -> Option<Elf64_Sym> {
        const SIZE: usize = size_of::<Elf64_Sym>();
        let bytes = self.symbols.get(index * SIZE..)?.first_chunk::<SIZE>()?;
        // SAFETY: a symbol is plain integers, and these are as many bytes as it has.
        let symbol = unsafe { bytes.as_ptr().cast::<Elf64_Sym>().read_unaligned() };
        (symbol.st_info & 15 == STT_FUNC && symbol.st_shndx != 0).then_some(symbol)
    }

    fn name(&self, symbol: &Elf64_Sym) -> Option<&'a [u8]> {
        let name = CStr::from_bytes_until_nul(self.names.get(symbol.st_name as usize..)?);
        Some(name.ok()?.to_bytes())
    }

    /// Where the function with this name is in memory.
    pub fn address_of(&self, name: &str) -> Option<usize> {
        let candidates = match &self.gnu_hash {
            Some(table) => {
                let step = |hash: u32, byte| hash.wrapping_mul(33).wrapping_add(u32::from(byte));
                let bucket = name.bytes().fold(5381, step) as usize % (table.buckets.len() / 4);
                table.group(word(table.buckets, bucket)?)?
            }
            None => 0..self.count()?,
        };
        let mut functions = candidates.filter_map(|index| self.function(index));
        let found = functions.find(|symbol| self.name(symbol) == Some(name.as_bytes()))?;
        Some(self.image.bias.wrapping_add(found.st_value as usize))
    }
}

/// Chains of functions by address range. It takes one pass to build, where sorting PyTorch's
/// symbols would take several times as long.
pub struct AddressIndex {
    bucket_size: usize,
    /// Symbol indexes; 0 ends a chain.
    heads: Vec<u32>,
    next: Vec<u32>,
}

impl AddressIndex {
    pub fn new(exports: &Exports) -> Self {
        let count = exports.count().unwrap_or(0);
        let bucket_size = (exports.image.extent() / count.max(1) + 1).next_power_of_two();
        let (mut heads, mut next) = (vec![0; count + 1], vec![0; count]);
        for (index, next) in next.iter_mut().enumerate() {
            if let Some(symbol) = exports.function(index)
                && let Some(head) = heads.get_mut(symbol.st_value as usize >> bucket_size.ilog2())
            {
                *next = std::mem::replace(head, index as u32);
            }
        }
        Self { bucket_size, heads, next }
    }

    /// The function that contains this file address. The one merely before it is no answer.
    pub fn name_at<'a>(&self, exports: &Exports<'a>, offset: usize) -> Option<&'a [u8]> {
        let nearest =
            self.heads.get(..=offset / self.bucket_size)?.iter().rev().find_map(|&head| {
                let chain =
                    std::iter::successors(Some(head), |&at| self.next.get(at as usize).copied());
                let functions =
                    chain.take_while(|&at| at != 0).filter_map(|at| exports.function(at as usize));
                let before = functions.filter(|symbol| symbol.st_value as usize <= offset);
                before.max_by_key(|symbol| (symbol.st_value, symbol.st_size))
            })?;
        (offset as u64 - nearest.st_value < nearest.st_size).then(|| exports.name(&nearest))?
    }
}
