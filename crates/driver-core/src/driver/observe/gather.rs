//! One round of questions about a sandbox, to the runtime and to the kernel.

use futures::future::join_all;

use super::handles::Handles;
use crate::driver::link::Link;
use crate::labels::Identity;
use crate::model::deadlines::FOLLOW_UP_TIMEOUT;
use crate::model::{Answer, Member, MemberObservation, Observation, Record, Reply, WatchState};
use crate::timeout::in_time;

pub(super) async fn gather(
    link: &Link,
    handles: &Handles,
    record: &Record,
    watch: WatchState,
) -> Observation {
    let (began, known_instance) = (link.now(), link.instance());
    handles.reattach(record);
    // The anchor is asked last, so that its snapshot is never older than a workload's.
    let inspect = |member| inspect(link, handles, record, member);
    let mut replies = join_all(record.current.workloads().map(inspect)).await;
    if let Some(anchor) = record.current.anchor() {
        replies.insert(0, inspect(anchor).await);
    }
    let pairs = record.members().iter().zip(replies).zip(handles.read_all(record));
    let mut members: Vec<MemberObservation> = pairs
        .map(|((member, reply), kernel_states)| MemberObservation {
            tag: member.tag.clone(),
            epoch: member.epoch,
            reply,
            replay: None,
            kernel_states,
        })
        .collect();

    let limit = match members.iter().all(|seen| !matches!(seen.reply, Reply::Failed(_))) {
        true => record.follow_up_timeout(began, link.now(), link.read_timeout()),
        false => FOLLOW_UP_TIMEOUT,
    };
    let traits = link.traits();
    let needs_ping = record.members().iter().zip(&members).any(|(member, seen)| {
        seen.needs_evidence(member) || traits.restart_ends_tasks && member.event_log.awaits_ping()
    });
    let ping = if needs_ping { Some(link.ping(limit).await) } else { None };
    let serving = ping.as_ref().is_some_and(|ping| matches!(ping.answer, Answer::Serving(_)));
    let replays = record.members().iter().zip(&mut members).map(|(member, seen)| async move {
        let wanted =
            serving && seen.needs_evidence(member) && seen.needs_replay(member, began, traits);
        if let Some(container) = member.container.as_ref().filter(|_| wanted) {
            seen.replay = in_time(limit, link.backend().recent_events(container)).await.ok();
        }
    });
    join_all(replays).await;
    Observation { began, members, ping, continuous: watch.is_continuous(), known_instance }
}

async fn inspect(link: &Link, handles: &Handles, record: &Record, member: &Member) -> Reply {
    let Some(container) = &member.container else { return Reply::Absent };
    let identity = Identity { owner: link.owner(), sandbox: &record.id, tag: &member.tag };
    let absent = match link.query(link.backend().inspect(container)).await {
        Ok(Some(snapshot)) if identity.matches(&snapshot.labels) => {
            if let Some(pid) = snapshot.pid.filter(|_| snapshot.task.is_alive()) {
                handles.attach(record, member, pid);
            }
            return Reply::Found(Box::new(snapshot));
        }
        Ok(_) if member.absent => Ok(()),
        // Another runtime on the same socket would say this of every container.
        Ok(_) => link.verify().await,
        Err(error) => Err(error),
    };
    absent.map_or_else(|error| Reply::Failed(error.to_string()), |()| Reply::Absent)
}
