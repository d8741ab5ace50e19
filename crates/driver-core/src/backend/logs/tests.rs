//! Both readers against a log whose records are not its lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Take, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use sandbox_driver_api::{LogOptions, Output, OutputStream, Result, StreamKind};

use super::*;

/// Each record is a second, a stream and text, with `$` for a newline. It has the newest files of
/// the log under rising names, and the same records for requests.
#[derive(Clone)]
struct Log {
    folder: Arc<tempfile::TempDir>,
    files: Arc<Mutex<Vec<Vec<String>>>>,
}

const KEPT_FILES: usize = 3;

impl Log {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap().into(), files: Arc::default() }
    }

    fn path(&self, number: usize) -> PathBuf {
        self.folder.path().join(number.to_string())
    }

    fn add_file(&self, records: &[&str]) {
        let mut files = self.files.lock().unwrap();
        let mut file = File::create(self.path(files.len())).unwrap();
        records.iter().for_each(|record| writeln!(file, "{record}").unwrap());
        files.push(records.iter().map(|record| (*record).to_owned()).collect());
        if let Some(old) = files.len().checked_sub(KEPT_FILES + 1) {
            std::fs::remove_file(self.path(old)).unwrap();
        }
    }

    fn both(&self, options: &LogOptions) -> [OutputStream; 2] {
        let ended = || std::future::ready(Ok(()));
        let files = read_files(self.clone(), options.clone(), ended()).unwrap();
        [files, read_requests(self.clone(), options.clone(), ended())]
    }
}

fn parse(record: &str) -> Output {
    let [second, stream, text] = record.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let stream = if stream == "e" { StreamKind::Stderr } else { StreamKind::Stdout };
    Output::new(stream, text.replace('$', "\n"))
        .time(Timestamp::from_second(second.parse().unwrap()).unwrap())
}

impl LogFiles for Log {
    fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn newest_first(&self) -> Box<dyn Iterator<Item = PathBuf> + '_> {
        Box::new((0..self.files.lock().unwrap().len()).rev().map(|number| self.path(number)))
    }

    fn read(
        &self,
        file: &mut Take<&mut BufReader<File>>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Record> {
        let mut line = String::new();
        file.read_line(&mut line)?;
        let record = parse(line.strip_suffix('\n').ok_or(io::ErrorKind::UnexpectedEof)?);
        bytes.extend(&record.bytes);
        Ok((record.stream, record.time.unwrap()))
    }
}

#[async_trait]
impl LogRequests for Log {
    async fn last(&self, count: Option<u64>) -> Result<OutputStream> {
        let files = self.files.lock().unwrap();
        let all = files[files.len().saturating_sub(KEPT_FILES)..].concat();
        let first = all.len().saturating_sub(count.map_or(usize::MAX, |count| count as usize));
        Ok(futures::stream::iter(all).skip(first).map(|record| Ok(parse(&record))).boxed())
    }

    async fn news(&self) -> Result<OutputStream> {
        Ok(futures::stream::pending().boxed())
    }
}

async fn text(log: OutputStream) -> Result<String> {
    let bytes = log.map_ok(|piece| piece.bytes.to_vec()).try_concat().await?;
    Ok(String::from_utf8(bytes).unwrap().replace('\n', "$"))
}

#[tokio::test]
async fn a_tail_counts_lines_across_records_files_and_streams() {
    let log = Log::new();
    log.add_file(&["1 o a$b", "2 o b$c"]);
    log.add_file(&["3 e x$", "3 o c$", "4 e d"]);
    File::options().append(true).open(log.path(1)).unwrap().write_all(b"5 o torn").unwrap();
    let all = LogOptions::default;
    for (options, expected) in [
        (all().follow(true), "a$bb$cx$c$d"),
        (all().tail(0), ""),
        (all().tail(1), "d"),
        (all().tail(2), "x$d"),
        (all().tail(3).follow(true), "cx$c$d"),
        (all().tail(4), "bb$cx$c$d"),
        (all().tail(u64::MAX), "a$bb$cx$c$d"),
        (all().since(Timestamp::from_second(2).unwrap()), "cx$c$d"),
        (all().since(Timestamp::from_second(3).unwrap()), "x$d"),
        (all().since(Timestamp::from_second(3).unwrap()).tail(3), "x$d"),
    ] {
        for read in log.both(&options) {
            assert_eq!(text(read).await.unwrap(), expected, "{options:?}");
        }
    }
}

#[tokio::test]
async fn a_tail_is_whole_however_many_records_a_line_takes() {
    let log = Log::new();
    let records: Vec<_> = (1..=3000)
        .map(|n| format!("{} o x{}", n / 7, if n % 500 == 0 { "$" } else { "" }))
        .collect();
    records
        .chunks(1000)
        .for_each(|file| log.add_file(&Vec::from_iter(file.iter().map(String::as_str))));
    for read in log.both(&LogOptions::default().tail(2)) {
        assert_eq!(text(read).await.unwrap(), format!("{}$", "x".repeat(500)).repeat(2));
    }
}

#[tokio::test]
async fn a_follower_gets_each_record_once_through_rotations_and_is_told_of_a_gap() {
    for by_requests in [false, true] {
        let (log, options) = (Log::new(), LogOptions::default().follow(true));
        let mut follower = match by_requests {
            true => read_requests(log.clone(), options, std::future::pending()),
            false => read_files(log.clone(), options, std::future::pending()).unwrap(),
        };
        for second in 1..=6 {
            // Only their order tells these two apart.
            let record = format!("{second} o same$");
            log.add_file(&[&record, &record]);
            let mut got = Vec::new();
            while got.len() < "same\nsame\n".len() {
                got.extend(follower.try_next().await.unwrap().unwrap().bytes);
            }
            assert_eq!(got, b"same\nsame\n");
        }
        // The follower cannot look while all this happens.
        {
            let mut files = log.files.lock().unwrap();
            (3..6).for_each(|old| std::fs::remove_file(log.path(old)).unwrap());
            std::fs::write(log.path(9), "9 o late$\n").unwrap();
            files.extend([vec![], vec![], vec![], vec!["9 o late$".to_owned()]]);
        }
        assert!(text(follower).await.unwrap_err().message().contains("lines are missing"));
    }
}

#[tokio::test]
async fn a_tail_that_was_counted_before_a_rotation_fails_and_skips_no_line() {
    /// Rotates after each answer that has the whole log.
    struct Rotating(Log);

    #[async_trait]
    impl LogRequests for Rotating {
        async fn last(&self, count: Option<u64>) -> Result<OutputStream> {
            let records = self.0.last(count).await;
            if count.is_none() {
                self.0.add_file(&["4 o d$"]);
            }
            records
        }

        async fn news(&self) -> Result<OutputStream> {
            self.0.news().await
        }
    }

    let log = Log::new();
    ["1 o a$", "2 o b$", "3 o c$"].into_iter().for_each(|record| log.add_file(&[record]));
    let tail = read_requests(Rotating(log), LogOptions::default().tail(2), std::future::pending());
    assert!(text(tail).await.unwrap_err().message().contains("lines are missing"));
}
