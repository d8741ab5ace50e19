//! Images as people have them, checked and put in the one form that every runtime loads.
//!
//! That form is a plain `docker save` archive. All of it is checked before a runtime sees any, so a
//! bad archive leaves no image behind, not even the good ones that it holds.
//!
//! [`Blobs`] reads that form for a runtime that cannot load it by itself.

mod blobs;
mod layer;
mod layout;
mod prepare;
mod saved;
mod scratch;
mod source;
mod spooled;
#[cfg(test)]
mod tests;

pub use blobs::{Blob, Blobs};
pub use layer::CleanLayer;
pub(crate) use prepare::{Prepared, as_it_is, prepare};
pub use saved::Image;
pub(crate) use spooled::Spooled;
