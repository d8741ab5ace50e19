//! Carrying out an expiry, after a last look for any use that no driver attends.

use sandbox_driver_api::{ContainerOptions, Desired, OnExpiry, Operation, Request, Result};
use sandbox_driver_guest::Guest;

use super::lease::Op;
use crate::model::{Member, Pending, Record, Unattended};
use crate::store::Durability;
use crate::{procfs, telemetry};

/// A table of sockets is read no further.
const TABLE_BYTES: u64 = 16 << 20;

impl Op {
    pub(super) async fn expire(&self) -> Result<()> {
        let now = || self.parts.records.now().wall;
        let record = self.check().await?;
        // Past its `ttl`, the intent is stored even if the runtime is unreachable.
        if record.pending.is_some() || !record.has_outlived_ttl(now()) {
            let record = self.prepare().await?;
            if record.is_overdue(now()) && !record.has_outlived_ttl(now()) {
                let found = self.unattended_use(&record).await;
                self.change(Durability::Observation, |record| record.found(found, now())).await?;
            }
        }
        // A use or a renewal takes no lease, so only this write shows that none came first.
        let begun = self.change(Durability::Intent, |record| {
            let action = record.is_overdue(now()).then(|| record.spend())?;
            let deletes = action == OnExpiry::Delete;
            let request = Request::new(if deletes { Operation::Delete } else { Operation::Stop });
            let request = request.with_reason(Some(Request::EXPIRED.to_owned()));
            let mut pending = Pending::new(request.clone(), None, record.run);
            // Nobody would hear of the volumes that were kept.
            pending.volumes.extend(record.image_volumes.iter().filter(|_| deletes).cloned());
            (record.desired, record.backoff, record.pending) =
                (Desired::Stopped, None, Some(pending));
            Some((action, request))
        });
        let Some((action, request)) = begun.await? else { return Ok(()) };
        tracing::info!(%action, "the sandbox has expired");
        telemetry::expired(action);
        self.observe().await?;
        match action {
            OnExpiry::Delete => self.remove_sandbox().await,
            _ => self.come_to_rest(&request, None).await,
        }
    }

    /// What cannot be found out counts as no use, or a workload that kills its guest would never be idle.
    async fn unattended_use(&self, record: &Record) -> Unattended {
        let running =
            || record.current.workloads().filter(|m| m.alive().is_some_and(|task| !task.paused));
        let mut found = Unattended::default();
        for member in running().filter(|_| record.lifetime.has_detached) {
            let place =
                ContainerOptions::default().container(&member.name).if_id(record.id.clone());
            let commands = self.parts.guest_calls.list_commands(record.name(), place).await;
            found.is_busy |= commands.iter().flatten().any(|command| command.result.is_none());
        }
        let ports = &record.current.spec.ports;
        if let Some(member) = running().next().filter(|_| !ports.is_empty()) {
            let is_published =
                |socket: &procfs::Socket| ports.iter().any(|own| own.port == socket.port);
            for table in ["tcp", "tcp6"] {
                let sockets = procfs::sockets(&self.network_file(record, member, table).await);
                found.is_busy |=
                    sockets.iter().any(|socket| socket.has_outside_peer && is_published(socket));
            }
            found.accepted =
                procfs::accepted_connections(&self.network_file(record, member, "snmp").await);
        }
        found
    }

    /// A file of a task's `/proc/net`: from the host if that sees it, and else through the guest.
    async fn network_file(&self, record: &Record, member: &Member, name: &str) -> Vec<u8> {
        let link = &self.parts.link;
        let is_in_sight =
            link.local_kernel().is_ok() && link.is_on_host(record, member) && !link.is_simulated();
        if let Some(pid) = member.alive().and_then(|task| task.pid).filter(|_| is_in_sight)
            && let Ok(bytes) = tokio::fs::read(format!("/proc/{pid}/net/{name}")).await
        {
            return bytes;
        }
        let path = &format!("/proc/net/{name}");
        let read = |guest: Guest| async move { guest.read_file(path, TABLE_BYTES).await };
        self.parts.guests.call(record, member, None, read).await.unwrap_or_default().into()
    }
}
