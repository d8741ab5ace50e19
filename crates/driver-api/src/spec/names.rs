//! The names of sandboxes, containers, volumes and networks.

use super::limits;
use crate::Result;

pub(crate) fn name(what: &str, name: &str) -> Result<()> {
    let most = limits::NAME_CHARS;
    require!(name.chars().count() <= most, "the {what} is longer than {most} characters");
    require!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)),
        "the {what} {name:?} is invalid: use letters, digits, '_', '.' and '-', and start with a \
         letter or digit"
    );
    Ok(())
}
