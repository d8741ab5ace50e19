//! The driver on a store that another release, or some damage, has written to.

use std::time::Duration;

use futures::StreamExt;
use sandbox_driver_api::*;
use serde_json::{Value, json};

use super::{Flavor, MemoryBackend, Simulation};
use crate::{Driver, DriverConfig, Mode, lock};

const MINUTE: Duration = Duration::from_secs(60);

struct Fixture {
    simulation: Simulation,
    /// The container of the sandbox `web`.
    container: ContainerId,
}

impl Fixture {
    /// The sandboxes `web`, in its second run, and `other`. No driver is open.
    async fn new() -> Result<Self> {
        Self::on(Flavor::Docker).await
    }

    async fn on(flavor: Flavor) -> Result<Self> {
        let simulation = Simulation::new(flavor);
        let driver = simulation.driver(DriverConfig::new("state")).await?;
        for name in ["web", "other"] {
            let main = ContainerSpec::new("image").volume(Mount::volume(name, "/data"));
            driver.run(SandboxSpec::new(name, main).label("tag", "mine")).await?;
        }
        let status = driver.restart("web", StopOptions::default()).await?;
        Ok(Self { simulation, container: status.containers[0].id.clone().expect("a container") })
    }

    async fn open(&self, mode: Mode) -> Result<Driver<MemoryBackend>> {
        self.simulation.driver(DriverConfig { mode, ..DriverConfig::new("state") }).await
    }

    fn sql<T>(&self, work: impl FnOnce(&rusqlite::Connection) -> rusqlite::Result<T>) -> T {
        lock(&self.simulation.states).values().next().expect("a store").edit(work)
    }

    fn text(&self) -> String {
        self.sql(|db| {
            db.query_row("SELECT record FROM sandboxes WHERE name = 'web'", [], |row| row.get(0))
        })
    }

    fn record(&self) -> Value {
        serde_json::from_str(&self.text()).expect("JSON")
    }

    /// Commits this as the record of `web`.
    fn write(&self, record: impl ToString) {
        self.sql(|db| {
            db.execute("UPDATE meta SET seq = seq + 1", [])?;
            let put =
                "UPDATE sandboxes SET record = ?, seq = (SELECT seq FROM meta) WHERE name = 'web'";
            db.execute(put, [record.to_string()])
        });
    }
}

/// Adds the key `later` to every struct, with its place as the value.
fn mark(value: &mut Value, place: &str) {
    match value {
        Value::Array(items) => {
            items
                .iter_mut()
                .enumerate()
                .for_each(|(at, item)| mark(item, &format!("{place}/{at}")));
        }
        // The others are maps, enums, and the standard library's durations.
        Value::Object(keys) if keys.len() > 1 && !keys.contains_key("secs") => {
            keys.iter_mut().for_each(|(key, value)| mark(value, &format!("{place}/{key}")));
            keys.insert("later".into(), place.into());
        }
        _ => {}
    }
}

#[tokio::test(start_paused = true)]
async fn unknown_keys_and_words_stay_with_their_objects_through_every_rewrite() -> Result<()> {
    let fixture = Fixture::new().await?;
    let mut record = fixture.record();
    record["last_exit"]["cause"] = json!("abducted");
    mark(&mut record, "");
    fixture.write(&record);
    fixture.sql(|db| {
        db.execute("UPDATE exits SET exit = json_set(exit, '$.later', 'history')", [])?;
        db.execute("UPDATE meta SET runtime = json_set(runtime, '$.info.later', 'runtime')", [])
    });
    let later = |place: &str| fixture.record().pointer(&format!("{place}/later")).cloned();

    let driver = fixture.open(Mode::Watching).await?;
    assert!(driver.status("web").await?.ready);
    driver.stop("web", StopOptions::default()).await?;
    assert_eq!(fixture.record()["last_exit"]["cause"], "abducted");
    let task = "/current/members/0/life";
    let lasting = [
        "",
        "/current",
        "/current/spec",
        "/current/spec/containers/0/volumes/0",
        "/current/members/0",
        "/status",
        "/status/containers/0",
    ];
    for place in
        lasting.into_iter().chain([task, "/current/members/0/life/kernel/proof", "/last_exit"])
    {
        assert_eq!(later(place), Some(json!(place)));
    }

    fixture.simulation.stop_daemon().await;
    fixture.simulation.start_daemon().await;
    assert_eq!(driver.start("web").await?.run, 3);
    lasting.into_iter().for_each(|place| assert_eq!(later(place), Some(json!(place))));
    assert_eq!((later(task), later("/last_exit")), (None, None), "these are other objects now");
    let kept = "SELECT exit ->> 'later', runtime ->> '$.info.later' FROM exits, meta
        WHERE run = 1 AND sandbox = (SELECT id FROM sandboxes WHERE name = 'web')";
    let kept: (String, String) = fixture.sql(|db| db.query_row(kept, [], |row| row.try_into()));
    assert_eq!(kept, ("history".into(), "runtime".into()));

    // The old spec is set aside during a trial, and comes back whole.
    let unready = ContainerSpec::new("image").readiness(Probe::tcp(1));
    let options = ReplaceOptions::default().ready_timeout(Duration::from_secs(2));
    driver.replace(SandboxSpec::new("web", unready), options.clone()).await.unwrap_err();
    lasting.into_iter().for_each(|place| assert_eq!(later(place), Some(json!(place))));
    driver.replace(driver.spec("web").await?, options).await?;
    assert_eq!((later(""), later("/current/spec")), (Some(json!("")), None));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn no_container_is_made_from_a_spec_with_a_key_that_is_not_known() -> Result<()> {
    let fixture = Fixture::new().await?;
    let mut record = fixture.record();
    record["current"]["spec"]["gpus"] = json!("none");
    fixture.write(record);
    let driver = fixture.open(Mode::Watching).await?;
    assert!(driver.restart("web", StopOptions::default()).await?.ready);

    fixture.simulation.remove(&fixture.container);
    let error = driver.recover("web", RecoverOptions::default()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.message().contains("gpus"), "{error}");
    let status = driver.status("web").await?;
    assert_eq!((status.phase, status.remedy), (Phase::Gone, Remedy::Replace));
    assert!(driver.replace(driver.spec("web").await?, ReplaceOptions::default()).await?.ready);
    Ok(())
}

fn assert_unreadable(status: &Status) {
    assert_eq!((&*status.name, status.phase, status.ready), ("web", Phase::Unknown, false));
    assert!(status.has(ConditionKind::RecordUnreadable));
    assert!(!json!(status).to_string().contains("hunter2"));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_cannot_be_read_affects_its_sandbox_alone_and_is_left_as_it_is() -> Result<()>
{
    for mode in [Mode::Watching, Mode::OnDemand] {
        let fixture = Fixture::new().await?;
        let (sound, mut newer) = (fixture.text(), fixture.record());
        newer["current"]["members"][0]["file_source"] = json!("hunter2");
        fixture.write(&newer);
        let driver = fixture.open(mode).await?;

        assert_unreadable(&driver.status("web").await?);
        let listed = driver.list().await?;
        assert!(listed[0].ready);
        assert_unreadable(&listed[1]);
        assert_eq!(driver.history("web").await?.len(), 1);
        let error = driver.stop("web", StopOptions::default()).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Store && error.message().contains("web"), "{error}");
        let twin = SandboxSpec::new("web", ContainerSpec::new("image"));
        assert_eq!(driver.create(twin).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(
            (driver.gc(GcOptions::default()).await?, driver.adopt().await?),
            (vec![], vec![])
        );
        assert!(driver.restart("other", StopOptions::default()).await?.ready);
        assert_eq!(fixture.record(), newer);

        let mut events = driver.watch_with(WatchOptions::default().name("web")).await?;
        let Some(Ok(Event::Status { status, .. })) = events.next().await else {
            panic!("no status")
        };
        assert_unreadable(&status);
        assert_eq!(events.next().await.transpose()?, Some(Event::Synced));
        fixture.write(sound);
        let Some(Ok(Event::Status { status, .. })) = events.next().await else {
            panic!("no status")
        };
        assert_eq!((status.ready, status.run), (true, 2));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn adopt_rebuilds_a_record_that_was_damaged_under_a_watcher() -> Result<()> {
    let fixture = Fixture::new().await?;
    let driver = fixture.open(Mode::Watching).await?;
    let before = driver.status("web").await?;
    fixture.write(r#"{"id": "hunter2"#);
    let unknown = |status: &Status| (status.phase == Phase::Unknown).then(|| status.clone());
    assert_unreadable(&driver.wait_for("web", MINUTE, unknown).await?);

    let after = driver.adopt().await?.remove(0);
    assert_eq!((after.ready, &after.id, after.run), (true, &before.id, before.run));
    assert_eq!(after.containers[0].pid, before.containers[0].pid);
    driver.stop("web", StopOptions::default()).await?;
    assert_eq!(driver.history("web").await?.len(), 2);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_whose_record_cannot_be_read_can_be_deleted() -> Result<()> {
    for has_container in [true, false] {
        let fixture = Fixture::new().await?;
        if !has_container {
            fixture.simulation.remove(&fixture.container);
        }
        fixture.write("[]");
        let driver = fixture.open(Mode::OnDemand).await?;
        assert!(driver.delete("web", DeleteOptions::default()).await?.is_some());
        assert_eq!(driver.status("web").await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(fixture.simulation.containers().len(), 1);
        assert!(driver.status("other").await?.ready);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_watch_says_when_the_store_cannot_be_read_and_when_it_has_caught_up() -> Result<()> {
    let fixture = Fixture::new().await?;
    let driver = fixture.open(Mode::Watching).await?;
    let mut events = driver.watch_with(WatchOptions::default().name("nobody")).await?;
    let plain = driver.watch().await?;
    assert_eq!(events.next().await.transpose()?, Some(Event::Synced));

    fixture.sql(|db| db.execute_batch("ALTER TABLE meta RENAME TO away"));
    assert_eq!(events.next().await.transpose().unwrap_err().kind(), ErrorKind::Store);
    fixture.sql(|db| db.execute_batch("ALTER TABLE away RENAME TO meta"));
    assert_eq!(events.next().await.transpose()?, Some(Event::Synced));

    drop(driver);
    assert_eq!(events.next().await.transpose().unwrap_err().kind(), ErrorKind::Unreachable);
    assert!(events.next().await.is_none());
    assert_eq!(plain.filter(|event| std::future::ready(*event == Event::Synced)).count().await, 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_later_releases_cause_is_not_taken_for_an_open_one() -> Result<()> {
    let fixture = Fixture::new().await?;
    let driver = fixture.open(Mode::Watching).await?;
    fixture.simulation.exit(&fixture.container, 3);
    driver.wait_exit("web", MINUTE).await?;
    drop(driver);
    fixture.write(fixture.text().replace(r#""cause":"exited""#, r#""cause":"abducted""#));

    let driver = fixture.open(Mode::Watching).await?;
    let stopped = driver.stop("web", StopOptions::default()).await?;
    assert_eq!(stopped.exit.map(|exit| exit.cause), Some(Cause::Unknown));
    driver.start("web").await?;
    assert_eq!(fixture.record()["last_exit"]["cause"], "abducted");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_an_unreadable_record_may_mount_is_kept() -> Result<()> {
    for (mounted, kept) in [(Some("other"), true), (Some("web"), false), (None, true)] {
        let fixture = Fixture::new().await?;
        let mut record = fixture.record();
        record["current"]["spec"]["containers"][0]["volumes"][0]["source"] = json!(mounted);
        record["desired"] = json!(7);
        fixture.write(mounted.map_or(json!("damaged"), |_| record));
        let driver = fixture.open(Mode::OnDemand).await?;
        driver.delete("other", DeleteOptions::default().volumes(true)).await?;
        let found = crate::backend::Backend::inspect_volume(driver.backend(), "other").await?;
        assert_eq!(found.is_some(), kept, "{mounted:?}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_later_releases_spec_is_stopped_and_replaced_though_its_container_is_stuck() -> Result<()>
{
    let fixture = Fixture::on(Flavor::Podman).await?;
    let mut record = fixture.record();
    record["current"]["spec"]["gpus"] = json!("none");
    fixture.write(record);
    let driver = fixture.open(Mode::Watching).await?;
    fixture.simulation.kill_monitor(&fixture.container);
    assert_eq!(driver.stop("web", StopOptions::default()).await?.phase, Phase::Stopped);
    assert_eq!(driver.start("web").await.unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(driver.status("web").await?.remedy, Remedy::Replace);
    assert!(driver.replace(driver.spec("web").await?, ReplaceOptions::default()).await?.ready);
    Ok(())
}
