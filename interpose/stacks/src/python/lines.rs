//! Decodes the three forms of CPython's line table.

use super::layout::LineFormat;
use rustc_hash::FxHashMap;

/// The decoded tables start afresh at this many ranges, 48 MiB.
const MOST_RANGES: usize = 1 << 22;

/// The byte offset at which a run of instructions ends, and how far below the code's first line
/// they are, if they have a line.
type LineRange = (u32, Option<i32>);

/// Decoded tables, by the key of their code. Generated code has thousands of lines in one function,
/// too many to go through for each of them.
#[derive(Default)]
pub struct LineTables {
    tables: FxHashMap<u64, Box<[LineRange]>>,
    ranges: usize,
}

impl LineTables {
    /// How far below the code's first line the instruction at a byte offset is, if it has a line.
    pub fn line_delta<'a>(
        &mut self,
        (code, format): (u64, LineFormat),
        offset: usize,
        table: impl FnOnce() -> Option<&'a [u8]>,
    ) -> Option<Option<i32>> {
        if !self.tables.contains_key(&code) {
            if self.ranges >= MOST_RANGES {
                *self = Self::default();
            }
            let ranges = decode(format, table()?);
            // An entry of the map costs as much as a few ranges.
            self.ranges += ranges.len() + 8;
            self.tables.insert(code, ranges.into());
        }
        let ranges = &self.tables[&code];
        let index = ranges.partition_point(|&(end, _)| end as usize <= offset);
        Some(ranges.get(index).and_then(|&(_, delta)| delta))
    }
}

fn decode(format: LineFormat, table: &[u8]) -> Vec<LineRange> {
    let pairs = table.as_chunks().0.iter().map(|&[size, delta]| (u32::from(size), delta as i8));
    let (mut ranges, mut line) = (Vec::<LineRange>::new(), 0i32);
    let mut add = |size: u32, delta: Option<i32>| match ranges.last_mut() {
        Some((end, same)) if *same == delta => *end = end.saturating_add(size),
        last => {
            let start = last.map_or(0, |&mut (end, _)| end);
            ranges.push((start.saturating_add(size), delta));
        }
    };
    match format {
        LineFormat::Starts => {
            for (size, delta) in pairs {
                add(size, Some(line));
                line = line.wrapping_add(delta.into());
            }
            add(u32::MAX, Some(line));
        }
        LineFormat::Ranges => {
            for (size, delta) in pairs {
                let delta = (delta != i8::MIN).then_some(i32::from(delta));
                line = line.wrapping_add(delta.unwrap_or(0));
                add(size, delta.map(|_| line));
            }
        }
        LineFormat::Locations { .. } => {
            // Only the first byte of an entry has its top bit set.
            for (at, &head) in table.iter().enumerate().filter(|(_, byte)| **byte >= 128) {
                let form = (head >> 3) & 15;
                line = line.wrapping_add(match form {
                    10..=12 => i32::from(form - 10),
                    13 | 14 => signed_varint(&table[at + 1..]) as i32,
                    _ => 0,
                });
                add(u32::from(head & 7) * 2 + 2, (form != 15).then_some(line));
            }
        }
    }
    ranges
}

/// Six bits a byte, lowest first, with the sign in the lowest bit.
fn signed_varint(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_table_is_read_once() {
        let (table, mut reads) = ([4, 1].repeat(20_000), 0);
        let mut tables = LineTables::default();
        for line in 0..20_000 {
            let delta = tables.line_delta((1, LineFormat::Starts), 4 * line as usize + 2, || {
                reads += 1;
                Some(&table)
            });
            assert_eq!(delta, Some(Some(line)));
        }
        assert_eq!(reads, 1);
    }
}
