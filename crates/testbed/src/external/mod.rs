//! A harness on somebody else's server, with a program of theirs that injects the faults.

mod program;
mod requests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use program::Program;
use sandbox_driver::{ContainerId, RemoteDriver, RemoteOptions, SandboxDriver};
use sandbox_driver_conformance::{
    Behaviour, Fault, FoundContainer, Harness, Host, NotApplicable, Reach, Setup,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tempfile::TempDir;

use crate::drivers::{Supervising, supervise};
use crate::{IMAGE, image};

/// A harness on a server in any language. `docs/drivers.md` has the fault program's protocol.
///
/// The server must have no sandbox and no supervisor at work. Its token is in `SANDBOX_TOKEN`.
pub struct External {
    url: String,
    program: Program,
    hello: Hello,
    opened: AtomicU32,
    resets: AtomicU32,
    _images: TempDir,
}

/// What a fault program says of its runtime.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Hello {
    name: Option<String>,
    reach: Option<Extent>,
    /// Whether it starts and kills a server for each `open` and `close`.
    servers: bool,
    /// A folder that has the same path for the suite, the server and the runtime.
    folder: Option<PathBuf>,
    restart_ends_tasks: bool,
    kills_orphans: bool,
    signals_through_monitor: bool,
    crash_stalls_exec: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Extent {
    Containers,
    Daemon,
    Host,
}

impl External {
    /// Starts the program, which loads the test images.
    pub async fn start(url: &str, program: &Path) -> Result<Self> {
        let driver = RemoteDriver::new(url, RemoteOptions::from_env())?;
        let folder = tempfile::tempdir()?;
        let archive = folder.path().join("images.tar");
        image::write_archive(&archive).context("cannot build the test images")?;
        let program = Program::start(program, url)?;
        let hello: Hello =
            program.ask(json!({"call": "hello", "version": 1, "archive": archive})).await?;
        if !hello.servers {
            let count = driver.list().await?.len();
            ensure!(
                count == 0,
                "the suite would delete the server's sandboxes, and it has {count}"
            );
            let is_supervised = driver.info().await?.supervised == Some(true);
            ensure!(
                !is_supervised,
                "the suite runs a supervisor of its own: turn the server's off"
            );
        }
        let (opened, resets) = Default::default();
        let external =
            Self { url: url.to_owned(), program, hello, opened, resets, _images: folder };
        external.make_folder()?;
        Ok(external)
    }

    /// A folder that no earlier scenario has used.
    fn folder(&self) -> Option<PathBuf> {
        let name = format!("{}-{}", std::process::id(), self.resets.load(Ordering::SeqCst));
        Some(self.hello.folder.as_ref()?.join(name))
    }

    fn make_folder(&self) -> Result<()> {
        let Some(folder) = self.folder() else { return Ok(()) };
        std::fs::create_dir_all(&folder)
            .with_context(|| format!("cannot make {}", folder.display()))
    }

    async fn tell(&self, request: serde_json::Value) -> Result<()> {
        self.program.ask::<IgnoredAny>(request).await.map(drop)
    }
}

/// Has the program kill a server, before any later request.
struct Closing(Program, u32);

impl Drop for Closing {
    fn drop(&mut self) {
        drop(self.0.send(json!({"call": "close", "server": self.1})));
    }
}

#[async_trait]
impl Harness for External {
    fn name(&self) -> &str {
        self.hello.name.as_deref().unwrap_or("remote")
    }

    fn behaviour(&self) -> Behaviour {
        let (mut behaviour, told) = (Behaviour::default(), &self.hello);
        behaviour.restart_ends_tasks = told.restart_ends_tasks;
        behaviour.kills_orphans = told.kills_orphans;
        behaviour.signals_through_monitor = told.signals_through_monitor;
        behaviour.crash_stalls_exec = told.crash_stalls_exec;
        behaviour
    }

    fn reach(&self) -> Reach {
        match self.hello.reach {
            None | Some(Extent::Containers) => Reach::Containers,
            Some(Extent::Daemon) => Reach::Daemon,
            Some(Extent::Host) => Reach::Host,
        }
    }

    fn image(&self) -> &str {
        IMAGE
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        #[derive(Deserialize)]
        struct Opened {
            url: Option<String>,
        }
        let mut request = requests::special(setup)?;
        if !self.hello.servers {
            if let Some(key) = request.keys().next() {
                let why = format!("the fault program starts no server, with another {key} or not");
                return Err(NotApplicable(why).into());
            }
            return Ok(Arc::new(RemoteDriver::new(&self.url, RemoteOptions::from_env())?));
        }
        let number = self.opened.fetch_add(1, Ordering::SeqCst);
        request.extend([("call".to_owned(), json!("open")), ("server".to_owned(), json!(number))]);
        let Opened { url } = self.program.ask(request.into()).await?;
        let closing = Closing(self.program.clone(), number);
        let driver =
            RemoteDriver::new(url.as_ref().unwrap_or(&self.url), RemoteOptions::from_env())?;
        Ok(Arc::new(driver.keeping(closing)))
    }

    fn can_kill_drivers(&self) -> bool {
        self.hello.servers
    }

    fn supervise(&self, driver: Arc<dyn SandboxDriver>, first_delay: Duration) -> Supervising {
        supervise(driver, first_delay)
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        self.tell(requests::inject(&fault)?).await
    }

    async fn daemon_log(&self) -> Option<String> {
        let reply: serde_json::Value = self.program.ask(json!({"call": "log"})).await.ok()?;
        reply["log"].as_str().map(String::from)
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        #[derive(Deserialize)]
        struct Listed {
            containers: Vec<Container>,
        }
        #[derive(Deserialize)]
        struct Container {
            id: ContainerId,
            labels: BTreeMap<String, String>,
            alive: bool,
        }
        let Listed { containers } = self.program.ask(json!({"call": "containers"})).await?;
        Ok(containers
            .into_iter()
            .map(|own| FoundContainer::new(own.id, own.labels, own.alive))
            .collect())
    }

    async fn describe(&self, container: &ContainerId) -> Result<String> {
        let request = json!({"call": "inspect", "container": container});
        Ok(self.program.ask::<serde_json::Value>(request).await?.to_string())
    }

    async fn reset(&self) -> Result<()> {
        self.tell(json!({"call": "reset"})).await?;
        // A server that stays keeps the records of a scenario that has failed.
        if !self.hello.servers {
            let driver = RemoteDriver::new(&self.url, RemoteOptions::from_env())?;
            for status in driver.list().await? {
                let options = sandbox_driver::DeleteOptions::default().volumes(true);
                driver.delete(&status.name, options).await?;
            }
        }
        self.resets.fetch_add(1, Ordering::SeqCst);
        self.make_folder()
    }

    fn host(&self) -> Option<Host> {
        self.folder().map(crate::drivers::host)
    }
}

impl std::fmt::Debug for External {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("External").field("url", &self.url).finish_non_exhaustive()
    }
}
