//! What containers write.

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandbox_driver_api::{
    ByteSize, Capability, LogOptions, OutputStream, SandboxDriver, SandboxSpec, StreamKind,
    Timestamp,
};

use super::exec::read_until;
use crate::fixture::Fixture;
use crate::puppet::Act;
use crate::time::{eventually, wait_timeout};

/// Says when each run begins, and when its puppet has ended.
const NARRATOR: &str = "echo >>/runs; run=$(wc -l </runs); echo out $run; echo err $run >&2
    puppet graceful; echo end $run";

/// Standard output and standard error, with bytes that are not ASCII escaped.
type Streams = [String; 2];

async fn collect(mut output: OutputStream) -> Result<Streams> {
    let mut streams = Streams::default();
    let read = async {
        while let Some(piece) = output.try_next().await? {
            let text = &mut streams[usize::from(piece.stream == StreamKind::Stderr)];
            match std::str::from_utf8(&piece.bytes) {
                Ok(plain) if plain.is_ascii() => text.push_str(plain),
                _ => text.extend(piece.bytes.iter().map(|byte| match byte {
                    0..0x80 => char::from(*byte).to_string(),
                    _ => byte.escape_ascii().to_string(),
                })),
            }
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(wait_timeout(), read).await.context("the log did not end")??;
    Ok(streams)
}

async fn read(driver: &dyn SandboxDriver, name: &str, options: LogOptions) -> Result<Streams> {
    apart(driver, collect(driver.logs(name, options).await?).await?).await
}

/// A cluster gives both streams as one, in either order. The narrator's lines say whose they are.
async fn apart(driver: &dyn SandboxDriver, [out, err]: Streams) -> Result<Streams> {
    if !driver.info().await?.capabilities.has(Capability::Cluster) {
        return Ok([out, err]);
    }
    ensure!(err.is_empty(), "a log of one stream has a second: {err:?}");
    let (err, out) = out.split_inclusive('\n').partition(|line| line.starts_with("err "));
    Ok([out, err])
}

/// Waits until the whole log is this, since output takes a moment to get there.
async fn becomes(fixture: &mut Fixture, name: &str, expected: [&str; 2]) -> Result<()> {
    let driver = fixture.driver().await?;
    // A long run of one letter would push the rest out of a message.
    let shorten = |text: &str| text.replace(&"x".repeat(1000), "<1000 x>");
    let (expected, all) = (expected.map(shorten), LogOptions::default);
    let what = format!("the log {expected:?}");
    let observe = || async { Ok(read(&*driver, name, all()).await?.map(|text| shorten(&text))) };
    eventually(&what, observe, |log| *log == expected).await.map(drop)
}

async fn gives(fixture: &mut Fixture, options: LogOptions, expected: [&str; 2]) -> Result<()> {
    let log = read(&*fixture.driver().await?, "web", options.clone()).await?;
    ensure!(log == expected, "{options:?} gave {log:?}, and not {expected:?}");
    Ok(())
}

async fn begin(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.require(Capability::Logs).await
}

pub(super) async fn history(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    fixture.assume(Capability::PersistentRoot).await?;
    let all = LogOptions::default;
    fixture.driver().await?.create(SandboxSpec::new("web", fixture.script(NARRATOR))).await?;
    gives(fixture, all(), ["", ""]).await?;
    fixture.start("web").await?;
    let web = fixture.wait_ready("web", 1).await?;
    becomes(fixture, "web", ["out 1\n", "err 1\n"]).await?;

    fixture.close_if_shared().await?;
    fixture.tell(&web.main()?, Act::Exit(0)).await?;
    fixture.wait_exited("web", &["exited"]).await?;
    becomes(fixture, "web", ["out 1\nend 1\n", "err 1\n"]).await?;
    let between = Timestamp::now();
    fixture.start("web").await?;
    becomes(fixture, "web", ["out 1\nend 1\nout 2\n", "err 1\nerr 2\n"]).await?;
    fixture.sh("web", "printf 'a\\nb\\nc\\n' >/proc/1/fd/1").await?;
    let whole = ["out 1\nend 1\nout 2\na\nb\nc\n", "err 1\nerr 2\n"];
    becomes(fixture, "web", whole).await?;

    gives(fixture, all().tail(0), ["", ""]).await?;
    gives(fixture, all().tail(2), ["b\nc\n", ""]).await?;
    gives(fixture, all().tail(6), ["end 1\nout 2\na\nb\nc\n", "err 2\n"]).await?;
    gives(fixture, all().tail(u64::MAX), whole).await?;
    gives(fixture, all().since(between), ["out 2\na\nb\nc\n", "err 2\n"]).await?;
    gives(fixture, all().since(between).tail(1), ["c\n", ""]).await?;
    gives(fixture, all().since(Timestamp::now()), ["", ""]).await
}

pub(super) async fn follow(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    let web = fixture.run(SandboxSpec::new("web", fixture.script(NARRATOR))).await?;
    becomes(fixture, "web", ["out 1\n", "err 1\n"]).await?;
    fixture.sh("web", "echo old >/proc/1/fd/1").await?;
    becomes(fixture, "web", ["out 1\nold\n", "err 1\n"]).await?;

    let (driver, follow) = (fixture.driver().await?, LogOptions::default().follow(true));
    let whole = driver.logs("web", follow.clone()).await?;
    let mut latest = driver.logs("web", follow.clone().tail(1)).await?;
    ensure!(read_until(&mut latest, "\n").await? == "old\n", "it began before its tail");
    fixture.sh("web", "echo new >/proc/1/fd/1").await?;
    ensure!(read_until(&mut latest, "\n").await? == "new\n", "it gave a line twice");
    fixture.tell(&web.main()?, Act::Exit(0)).await?;
    let rest = collect(latest).await?;
    ensure!(rest == ["end 1\n", ""], "up to the task's end it gave {rest:?}");
    let (whole, expected) =
        (apart(&*driver, collect(whole).await?).await?, ["out 1\nold\nnew\nend 1\n", "err 1\n"]);
    ensure!(whole == expected, "a reader that was late got {whole:?}");
    fixture.wait_exited("web", &["exited"]).await?;
    gives(fixture, follow, expected).await
}

pub(super) async fn bytes(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    let odd = "printf 'a\\0\\377\\r\\n\\n'; head -c 40000 /dev/zero | tr '\\0' x; printf '\\nopen'";
    let terminal = fixture.script("echo out; echo err >&2; exec sleep 86400").tty(true);
    fixture.launch(SandboxSpec::new("odd", fixture.script(odd))).await?;
    fixture
        .launch(fixture.pod("pod", terminal, fixture.script("echo side; exec sleep 86400")))
        .await?;
    fixture.wait_exited("odd", &["exited"]).await?;
    let end = if fixture.has(Capability::Cluster) { "\n" } else { "\r\n" };
    becomes(fixture, "odd", [&format!("a\0\\xff{end}\n{}\nopen", "x".repeat(40_000)), ""]).await?;
    becomes(fixture, "pod", [&format!("out{end}err{end}"), ""]).await?;
    let driver = fixture.driver().await?;
    let observe = || read(&*driver, "pod", LogOptions::default().container("side"));
    eventually("the second workload's log", observe, |log| *log == ["side\n", ""]).await?;
    fixture.unless_on_cluster("the node's runtime drops a carriage return that ends a line")
}

pub(super) async fn whole(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    let (all, before) = (LogOptions::default, Timestamp::now());
    let script = "seq 60000; head -c 40000 /dev/zero | tr '\\0' x; printf '\\nopen'";
    fixture.launch(SandboxSpec::new("web", fixture.script(script))).await?;
    let (driver, long) = (fixture.driver().await?, "x".repeat(40_000));
    let expected: String = (1..=60_000).map(|number| format!("{number}\n")).collect();
    for when in ["while it runs", "after its end"] {
        let [log, _] = read(&*driver, "web", all().follow(true)).await?;
        ensure!(
            log == format!("{expected}{long}\nopen"),
            "{when}, it gave {} lines",
            log.lines().count()
        );
        fixture.wait_exited("web", &["exited"]).await?;
    }
    gives(fixture, all().tail(1), ["open", ""]).await?;
    gives(fixture, all().tail(3).follow(true), [&format!("60000\n{long}\nopen"), ""]).await?;

    // Some runtimes give only whole seconds.
    let (during, stamped) =
        (before.as_second()..=Timestamp::now().as_second(), all().timestamps(true));
    let pieces: Vec<_> = driver.logs("web", stamped.tail(3)).await?.try_collect().await?;
    let times: Vec<_> = pieces.iter().map(|piece| piece.time).collect();
    let fits =
        |time: &Option<Timestamp>| time.is_some_and(|time| during.contains(&time.as_second()));
    ensure!(!times.is_empty() && times.iter().all(fits), "expected times in {during:?}: {times:?}");
    Ok(())
}

pub(super) async fn rotated(fixture: &mut Fixture) -> Result<()> {
    const LIMIT: ByteSize = ByteSize::mib(1);
    /// Lines of 100 bytes, which are written at once.
    const BATCH: usize = 1000;
    begin(fixture).await?;
    fixture.launch(SandboxSpec::new("web", fixture.idle().log_size(LIMIT))).await?;
    let (driver, all) = (fixture.driver().await?, LogOptions::default);
    // Docker may hold back its reply until there is output.
    fixture.sh("web", "echo begin >/proc/1/fd/1").await?;
    let mut follower = driver.logs("web", all().follow(true)).await?;
    let (mut written, mut followed) = (String::from("begin\n"), Vec::new());
    for numbers in (0..40).map(|batch| batch * BATCH..(batch + 1) * BATCH) {
        let (first, last) = (numbers.start, numbers.end - 1);
        fixture
            .sh("web", &format!("printf '%099d\\n' $(seq {first} {last}) >/proc/1/fd/1"))
            .await?;
        written.extend(numbers.map(|number| format!("{number:099}\n")));
        while followed.len() < written.len() {
            let piece = tokio::time::timeout(wait_timeout(), follower.try_next()).await??;
            followed.extend(piece.context("following ended early")?.bytes);
        }
        ensure!(followed == written.as_bytes(), "lines were repeated or skipped before {last}");
        let [kept, _] = read(&*driver, "web", all()).await?;
        let is_end =
            written.strip_suffix(&kept).is_some_and(|gone| gone.is_empty() || gone.ends_with('\n'));
        let least = written.len().min(LIMIT.bytes() as usize / 4);
        ensure!(
            is_end && kept.len() >= least,
            "after line {last} it keeps {} bytes: {kept:.200}",
            kept.len()
        );
    }
    Ok(())
}

pub(super) async fn bounded(fixture: &mut Fixture) -> Result<()> {
    const LIMIT: ByteSize = ByteSize::mib(1);
    begin(fixture).await?;
    fixture.launch(SandboxSpec::new("web", fixture.idle().log_size(LIMIT))).await?;
    let before = fixture.harness.disk_usage().await?;
    let flood = "(yes $(printf %0999d 0) | head -n 12000; echo last) >/proc/1/fd/1";
    fixture.sh("web", flood).await?;
    let driver = fixture.driver().await?;
    let observe = || async {
        let [log, _] = read(&*driver, "web", LogOptions::default()).await?;
        let grown = fixture.harness.disk_usage().await?.saturating_sub(before);
        Ok((log.ends_with("0\nlast\n"), log.len() as u64, grown))
    };
    let most = 2 * LIMIT.bytes();
    let predicate = |&(ends, kept, grown): &_| ends && kept <= most && grown <= most;
    eventually("its last line, and at most 2 MiB in the log and on disk", observe, predicate)
        .await?;
    Ok(())
}
