//! Images: pulling, importing, making and using them.

mod archive;
mod content;
mod hosts;
pub(crate) mod names;
mod pull;
mod registry;
mod snapshot;
mod stored;
#[cfg(test)]
mod tests;
mod tls;

pub(crate) use archive::import;
pub(crate) use pull::pull;
pub(crate) use stored::Image;
