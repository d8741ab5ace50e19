//! Catching a mode that is written in decimal and meant in octal, like `mode = 400`.
//!
//! Only the file shows how a number was written. Programs write decimal modes on purpose, so those
//! that make sense as they stand, like 420 for 0o644, are left alone.

use toml::de::{DeTable, DeValue};

/// The offset and the digits of the first such mode.
pub(super) fn meant_as_octal<'a>(table: &'a DeTable<'_>) -> Option<(usize, &'a str)> {
    table.iter().find_map(|(key, value)| match (&**key.get_ref(), value.get_ref()) {
        ("containers" | "files" | "tmpfs", DeValue::Array(items)) => {
            items.iter().filter_map(|item| item.get_ref().as_table()).find_map(meant_as_octal)
        }
        ("mode", DeValue::Integer(number)) if number.radix() == 10 => {
            let digits = number.as_str();
            let (decimal, octal) = (digits.parse().ok()?, u32::from_str_radix(digits, 8).ok()?);
            let is_meant = is_usual(decimal) && (!is_usual(octal) || decimal == 0o777);
            (decimal != octal && !is_meant).then_some((value.span().start, digits))
        }
        _ => None,
    })
}

/// Whether the owner may read, nobody has a right that those before them lack, nobody writes
/// without reading, and the sticky bit is only on a folder that several may write.
fn is_usual(mode: u32) -> bool {
    let [special, owner, group, other] = [9, 6, 3, 0].map(|shift| mode >> shift & 7);
    let nested = group & !owner == 0 && other & !group == 0;
    let writers_read = [group, other].iter().all(|rights| rights & 6 != 2);
    let is_shared = special == 0 || owner == 7 && group >= 5;
    mode <= 0o7777 && owner & 4 != 0 && nested && writers_read && is_shared
}
