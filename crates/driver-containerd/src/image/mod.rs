//! Images: pulling, importing and using them.

mod archive;
mod content;
mod hosts;
mod pull;
mod registry;
mod stored;
#[cfg(test)]
mod tests;
mod tls;

pub(crate) use archive::import;
pub(crate) use pull::pull;
pub(crate) use stored::Image;
