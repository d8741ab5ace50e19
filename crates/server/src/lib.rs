//! Any [`SandboxDriver`](sandbox_driver_api::SandboxDriver) over HTTP.
//!
//! Each route is one call of the trait, and [`openapi`] describes them all. A [`Server`] listens by
//! itself, or gives its [router](Server::router) to an axum application. It applies no restart
//! policy, so run a supervisor beside it.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use sandbox_driver_api::{Result, SandboxDriver};
//! use sandbox_driver_server::{Listen, Server, Tokens};
//!
//! async fn serve(driver: Arc<dyn SandboxDriver>) -> Result<()> {
//!     let tokens = Tokens::read("/etc/gateway/tokens".as_ref())?;
//!     let listening = Server::new(driver).tokens(tokens).bind(Listen::new("127.0.0.1:7070")?).await?;
//!     listening.run(async { _ = tokio::signal::ctrl_c().await }).await;
//!     Ok(())
//! }
//! ```

mod call;
mod caller;
mod config;
mod connections;
mod extract;
mod failure;
mod gate;
mod listen;
mod openapi;
mod operation;
mod policy;
mod routes;
mod server;
mod session;
mod sse;
mod tokens;
mod upload;

pub use axum;
pub use caller::Caller;
pub use config::Limits;
pub use listen::Listen;
pub use policy::Allow;
pub use routes::openapi;
pub use server::{Listening, Server};
pub use tokens::Tokens;
