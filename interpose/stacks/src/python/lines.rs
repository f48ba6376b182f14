//! Decodes the three forms of CPython's line table.

use super::layout::Format;

/// How far below the code's first line the instruction at a byte offset is, if it has a line.
pub fn line_delta(format: Format, table: &[u8], offset: usize) -> Option<i64> {
    let pairs = table.as_chunks().0.iter().map(|&[size, delta]| (usize::from(size), delta as i8));
    let (mut end, mut line) = (0, 0);
    match format {
        Format::Starts => {
            let before = pairs.take_while(|(size, _)| {
                end += size;
                end <= offset
            });
            return Some(before.map(|(_, delta)| i64::from(delta)).sum());
        }
        Format::Ranges => {
            for (size, delta) in pairs {
                let delta = (delta != i8::MIN).then_some(i64::from(delta));
                (end, line) = (end + size, line + delta.unwrap_or(0));
                if offset < end {
                    return delta.map(|_| line);
                }
            }
        }
        Format::Locations { .. } => {
            // Only the first byte of an entry has its top bit set.
            for (at, &head) in table.iter().enumerate().filter(|(_, byte)| **byte >= 128) {
                let form = (head >> 3) & 15;
                end += usize::from(head & 7) * 2 + 2;
                line += match form {
                    10..=12 => i64::from(form - 10),
                    13 | 14 => signed_varint(&table[at + 1..]),
                    _ => 0,
                };
                if offset < end {
                    return (form != 15).then_some(line);
                }
            }
        }
    }
    None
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
