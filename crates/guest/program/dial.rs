//! A connection to a port on loopback, over IPv4 or else IPv6.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::protocol::{Failure, Subject};
use crate::sys;

pub(crate) struct Dial {
    socket: TcpStream,
    port: u16,
    /// Why IPv4 failed. That is the error to tell, since IPv6 may simply be off.
    first_error: Option<io::Error>,
    is_connecting: bool,
    pub was_reset: bool,
}

fn failed(error: &io::Error) -> Failure {
    Failure::of(Subject::Port, error, b"")
}

impl Dial {
    pub(crate) fn begin(port: u16) -> Result<Self, Failure> {
        match sys::begin_tcp(Ipv4Addr::LOCALHOST.into(), port) {
            Ok(socket) => {
                Ok(Self { socket, port, first_error: None, is_connecting: true, was_reset: false })
            }
            Err(error) => Self::begin_again(port, error),
        }
    }

    fn begin_again(port: u16, error: io::Error) -> Result<Self, Failure> {
        let socket =
            sys::begin_tcp(Ipv6Addr::LOCALHOST.into(), port).map_err(|_| failed(&error))?;
        Ok(Self { socket, port, first_error: Some(error), is_connecting: true, was_reset: false })
    }

    pub(crate) fn is_connecting(&self) -> bool {
        self.is_connecting
    }

    /// Goes on once the socket is writable. Gives it twice, as an input and an output, if it is connected.
    pub(crate) fn advance(&mut self) -> Result<Option<[File; 2]>, Failure> {
        let error = self.socket.take_error().unwrap_or_else(Some);
        match (error, &self.first_error) {
            (Some(_), Some(first)) => return Err(failed(first)),
            (Some(error), None) => {
                return Self::begin_again(self.port, error).map(|next| {
                    *self = next;
                    None
                });
            }
            (None, _) => self.is_connecting = false,
        }
        // Its bytes come as the caller wrote them, and have waited long enough.
        let _ = self.socket.set_nodelay(true);
        let copy = || self.socket.try_clone().map(OwnedFd::from).map_err(|error| failed(&error));
        Ok(Some([copy()?.into(), copy()?.into()]))
    }

    pub(crate) fn end_input(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

impl AsFd for Dial {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
