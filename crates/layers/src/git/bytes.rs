//! The numbers of git's binary formats.

pub fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

/// Seven bits in each byte, the highest first. Each byte that is not the last also adds one.
pub fn varint(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let [byte] = take(rest)?;
        value = value.checked_mul(128)? | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}

pub fn put_varint(bytes: &mut Vec<u8>, mut value: usize) {
    let start = bytes.len();
    bytes.push(value as u8 & 0x7f);
    while value >= 0x80 {
        value = (value >> 7) - 1;
        bytes.insert(start, value as u8 | 0x80);
    }
}
