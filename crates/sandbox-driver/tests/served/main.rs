//! The server and the remote driver together, on the simulation. The suite tests each call of the
//! trait through them, and this what lies between the two.

mod guards;
mod limits;
mod links;
mod played;
mod sessions;
mod stage;
mod tenants;
mod watches;
