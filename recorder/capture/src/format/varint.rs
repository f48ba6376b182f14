//! Variable-length numbers.

/// LEB128.
#[inline]
pub fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn take(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Bytes with their length before them.
pub fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::try_from(take(input)?).ok()?;
    input.split_off(..len)
}

/// Sizes and addresses mostly end in many zero bits, so two bits of the first byte say how many
/// were dropped.
const SCALES: [u32; 4] = [0, 9, 16, 20];
const MORE: u8 = 0x80;

#[inline]
pub fn put_scaled(out: &mut Vec<u8>, value: i64) {
    let zeros = value.trailing_zeros();
    let scale = SCALES[1..].iter().filter(|&&shift| zeros >= shift).count();
    let scaled = value >> SCALES[scale];
    let zigzag = ((scaled << 1) ^ (scaled >> 63)) as u64;
    let first = scale as u8 | (zigzag as u8 & 0x1f) << 2;
    match zigzag >> 5 {
        0 => out.push(first),
        rest => {
            out.push(first | MORE);
            put(out, rest);
        }
    }
}

#[inline]
pub fn take_scaled(input: &mut &[u8]) -> Option<i64> {
    let first = *input.split_off_first()?;
    let mut zigzag = u64::from(first >> 2 & 0x1f);
    if first & MORE != 0 {
        zigzag |= take(input)? << 5;
    }
    Some(((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)) << SCALES[usize::from(first & 3)])
}
