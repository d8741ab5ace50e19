//! What containers write.

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandbox_driver_api::{
    ByteSize, Capability, LogOptions, OutputStream, SandboxDriver, SandboxSpec, StreamKind,
    Timestamp,
};

use super::exec::read_until;
use crate::inside::eventually;
use crate::puppet::Act;
use crate::stage::Stage;
use crate::time::patience;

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
    tokio::time::timeout(patience(), read).await.context("the log did not end")??;
    Ok(streams)
}

async fn read(driver: &dyn SandboxDriver, name: &str, options: LogOptions) -> Result<Streams> {
    collect(driver.logs(name, options).await?).await
}

/// Waits until the whole log is this, since output takes a moment to get there.
async fn becomes(stage: &mut Stage, name: &str, expected: [&str; 2]) -> Result<()> {
    let driver = stage.driver().await?;
    // A long run of one letter would push the rest out of a message.
    let shorten = |text: &str| text.replace(&"x".repeat(1000), "<1000 x>");
    let (expected, all) = (expected.map(shorten), LogOptions::default);
    let what = format!("the log {expected:?}");
    let look = || async { Ok(read(&*driver, name, all()).await?.map(|text| shorten(&text))) };
    eventually(&what, look, |log| *log == expected).await.map(drop)
}

async fn gives(stage: &mut Stage, options: LogOptions, expected: [&str; 2]) -> Result<()> {
    let log = read(&*stage.driver().await?, "web", options.clone()).await?;
    ensure!(log == expected, "{options:?} gave {log:?}, and not {expected:?}");
    Ok(())
}

async fn begin(stage: &mut Stage) -> Result<()> {
    stage.host().await?;
    stage.require(Capability::Logs).await
}

pub(super) async fn history(stage: &mut Stage) -> Result<()> {
    begin(stage).await?;
    let all = LogOptions::default;
    stage.driver().await?.create(SandboxSpec::new("web", stage.script(NARRATOR))).await?;
    gives(stage, all(), ["", ""]).await?;
    stage.driver().await?.start("web").await?;
    let web = stage.running("web", 1).await?;
    becomes(stage, "web", ["out 1\n", "err 1\n"]).await?;

    stage.close().await?;
    stage.tell(&web.main()?, Act::Exit(0)).await?;
    stage.exited("web", &["exited"]).await?;
    becomes(stage, "web", ["out 1\nend 1\n", "err 1\n"]).await?;
    let between = Timestamp::now();
    stage.driver().await?.start("web").await?;
    becomes(stage, "web", ["out 1\nend 1\nout 2\n", "err 1\nerr 2\n"]).await?;
    stage.sh("web", "printf 'a\\nb\\nc\\n' >/proc/1/fd/1").await?;
    let whole = ["out 1\nend 1\nout 2\na\nb\nc\n", "err 1\nerr 2\n"];
    becomes(stage, "web", whole).await?;

    gives(stage, all().tail(0), ["", ""]).await?;
    gives(stage, all().tail(2), ["b\nc\n", ""]).await?;
    gives(stage, all().tail(6), ["end 1\nout 2\na\nb\nc\n", "err 2\n"]).await?;
    gives(stage, all().tail(u64::MAX), whole).await?;
    gives(stage, all().since(between), ["out 2\na\nb\nc\n", "err 2\n"]).await?;
    gives(stage, all().since(between).tail(1), ["c\n", ""]).await?;
    gives(stage, all().since(Timestamp::now()), ["", ""]).await
}

pub(super) async fn follow(stage: &mut Stage) -> Result<()> {
    begin(stage).await?;
    let web = stage.run(SandboxSpec::new("web", stage.script(NARRATOR))).await?;
    becomes(stage, "web", ["out 1\n", "err 1\n"]).await?;
    stage.sh("web", "echo old >/proc/1/fd/1").await?;
    becomes(stage, "web", ["out 1\nold\n", "err 1\n"]).await?;

    let (driver, follow) = (stage.driver().await?, LogOptions::default().follow(true));
    let whole = driver.logs("web", follow.clone()).await?;
    let mut latest = driver.logs("web", follow.clone().tail(1)).await?;
    ensure!(read_until(&mut latest, "\n").await? == "old\n", "it began before its tail");
    stage.sh("web", "echo new >/proc/1/fd/1").await?;
    ensure!(read_until(&mut latest, "\n").await? == "new\n", "it gave a line twice");
    stage.tell(&web.main()?, Act::Exit(0)).await?;
    let rest = collect(latest).await?;
    ensure!(rest == ["end 1\n", ""], "up to the task's end it gave {rest:?}");
    let (whole, expected) = (collect(whole).await?, ["out 1\nold\nnew\nend 1\n", "err 1\n"]);
    ensure!(whole == expected, "a reader that was late got {whole:?}");
    stage.exited("web", &["exited"]).await?;
    gives(stage, follow, expected).await
}

pub(super) async fn bytes(stage: &mut Stage) -> Result<()> {
    begin(stage).await?;
    let odd = "printf 'a\\0\\377\\r\\n\\n'; head -c 40000 /dev/zero | tr '\\0' x; printf '\\nopen'";
    let terminal = stage.script("echo out; echo err >&2; exec sleep 86400").tty(true);
    stage.launch(SandboxSpec::new("odd", stage.script(odd))).await?;
    stage.launch(stage.pod("pod", terminal, stage.script("echo side; exec sleep 86400"))).await?;
    stage.exited("odd", &["exited"]).await?;
    becomes(stage, "odd", [&format!("a\0\\xff\r\n\n{}\nopen", "x".repeat(40_000)), ""]).await?;
    becomes(stage, "pod", ["out\r\nerr\r\n", ""]).await?;
    let driver = stage.driver().await?;
    let look = || read(&*driver, "pod", LogOptions::default().container("side"));
    eventually("the second workload's log", look, |log| *log == ["side\n", ""]).await.map(drop)
}

pub(super) async fn whole(stage: &mut Stage) -> Result<()> {
    begin(stage).await?;
    let (all, before) = (LogOptions::default, Timestamp::now());
    let script = "seq 60000; head -c 40000 /dev/zero | tr '\\0' x; printf '\\nopen'";
    stage.launch(SandboxSpec::new("web", stage.script(script))).await?;
    let (driver, long) = (stage.driver().await?, "x".repeat(40_000));
    let expected: String = (1..=60_000).map(|number| format!("{number}\n")).collect();
    for when in ["while it runs", "after its end"] {
        let [log, _] = read(&*driver, "web", all().follow(true)).await?;
        ensure!(
            log == format!("{expected}{long}\nopen"),
            "{when}, it gave {} lines",
            log.lines().count()
        );
        stage.exited("web", &["exited"]).await?;
    }
    gives(stage, all().tail(1), ["open", ""]).await?;
    gives(stage, all().tail(3).follow(true), [&format!("60000\n{long}\nopen"), ""]).await?;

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

pub(super) async fn rotated(stage: &mut Stage) -> Result<()> {
    const LIMIT: ByteSize = ByteSize::mib(1);
    /// Lines of 100 bytes, which are written at once.
    const BATCH: usize = 1000;
    begin(stage).await?;
    stage.launch(SandboxSpec::new("web", stage.idle().log_size(LIMIT))).await?;
    let (driver, all) = (stage.driver().await?, LogOptions::default);
    // Docker may hold back its reply until there is output.
    stage.sh("web", "echo begin >/proc/1/fd/1").await?;
    let mut follower = driver.logs("web", all().follow(true)).await?;
    let (mut written, mut followed) = (String::from("begin\n"), Vec::new());
    for numbers in (0..40).map(|batch| batch * BATCH..(batch + 1) * BATCH) {
        let (first, last) = (numbers.start, numbers.end - 1);
        stage.sh("web", &format!("printf '%099d\\n' $(seq {first} {last}) >/proc/1/fd/1")).await?;
        written.extend(numbers.map(|number| format!("{number:099}\n")));
        while followed.len() < written.len() {
            let piece = tokio::time::timeout(patience(), follower.try_next()).await??;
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

pub(super) async fn bounded(stage: &mut Stage) -> Result<()> {
    const LIMIT: ByteSize = ByteSize::mib(1);
    begin(stage).await?;
    stage.launch(SandboxSpec::new("web", stage.idle().log_size(LIMIT))).await?;
    let before = stage.harness.disk_usage().await?;
    let flood = "(yes $(printf %0999d 0) | head -n 12000; echo last) >/proc/1/fd/1";
    stage.sh("web", flood).await?;
    let driver = stage.driver().await?;
    let look = || async {
        let [log, _] = read(&*driver, "web", LogOptions::default()).await?;
        let grown = stage.harness.disk_usage().await?.saturating_sub(before);
        Ok((log.ends_with("0\nlast\n"), log.len() as u64, grown))
    };
    let most = 2 * LIMIT.bytes();
    let holds = |&(ends, kept, grown): &_| ends && kept <= most && grown <= most;
    eventually("its last line, and at most 2 MiB in the log and on disk", look, holds).await?;
    Ok(())
}
