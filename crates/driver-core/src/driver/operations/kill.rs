//! `kill` takes no lease, so that it can cut short another call's grace period.

use futures::future::join_all;
use sandbox_driver_api::{Request, Result, SandboxId, Signal, Status};

use super::parts::Parts;
use super::resources::{SignalRequest, Target};
use crate::driver::records::{member_named, published, require_answer};
use crate::model::Member;
use crate::store::Durability;

pub(super) async fn kill(
    parts: &Parts,
    id: &SandboxId,
    request: &Request,
    signal: Signal,
    container: Option<&str>,
) -> Result<Status> {
    let Parts { records, observer, signals, .. } = parts;
    let record = observer.observe(id).await?;
    require_answer(&record)?;
    let members: Vec<&Member> = match container {
        Some(_) => vec![member_named(&record, container)?],
        None => record.current.workloads().collect(),
    };
    let spares_some = record.current.workloads().any(|workload| {
        workload.alive().is_some()
            && (signal != Signal::KILL || members.iter().all(|m| m.tag != workload.tag))
    });
    let ends = signal == Signal::KILL || signal == Signal::TERM;
    if ends && !spares_some {
        let cancelled = records.change(id, Durability::Intent, |record| {
            if record.lease.is_none() {
                record.cancel_start();
            }
            Ok(())
        });
        cancelled.await?;
    }
    let targets = members.into_iter().filter_map(|member| Target::new(&record, member));
    let kills = targets.map(|target| async move {
        let wanted = SignalRequest { request, signal, grace: None, forced: false };
        if signal != Signal::KILL {
            return signals.send(target, wanted, |_| Ok(())).await;
        }
        signals.thaw(target.member).await?;
        signals.send(target, wanted, |_| Ok(())).await?;
        signals.await_death(target).await
    });
    let sent = join_all(kills).await;
    let any_sent = sent.iter().any(Result::is_ok);
    let status = async {
        sent.into_iter().collect::<Result<()>>()?;
        observer.observe(id).await?;
        observer.settle(id).await?;
        published(&*records.store().get(id)?)
    };
    status.await.map_err(|e| if any_sent { e.with_outcome_unknown() } else { e })
}
