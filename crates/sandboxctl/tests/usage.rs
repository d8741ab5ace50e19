//! The command line, where it needs no daemon.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// A sandboxctl in `folder`, whose runtime is a socket there that does not exist.
fn command(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandboxctl"));
    command
        .current_dir(folder)
        .env_clear()
        .env("SANDBOX_RUNTIME", format!("docker://{}/no.sock", folder.display()))
        .env("SANDBOX_STATE", folder.join("state"))
        .args(arguments.split(' '));
    command
}

fn outcome(command: &mut Command) -> std::io::Result<(Option<i32>, String, String)> {
    let output = command.output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok((output.status.code(), text(&output.stdout), text(&output.stderr)))
}

/// Runs it with `spec` as the file `spec.toml`, which is also its input.
fn ctl(arguments: &str, spec: &[u8]) -> std::io::Result<(Option<i32>, String, String)> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("spec.toml");
    std::fs::write(&file, spec)?;
    outcome(command(folder.path(), arguments).stdin(std::fs::File::open(file)?))
}

#[test]
fn each_failure_has_its_exit_status_and_one_json_error() {
    let (huge, saved) = (vec![b'#'; 5 << 20], b"\xef\xbb\xbfname = \"a\"\r\nimage = \"b\"\r\n");
    for (arguments, spec, status, kind, named) in [
        ("list", &b""[..], 4, "unreachable", "no.sock does not exist"),
        ("run -f spec.toml", saved, 4, "unreachable", "no.sock"),
        ("--runtime tcp://example.invalid list", b"", 2, "invalid_input", "Unix socket"),
        ("run --name a/b image", b"", 2, "invalid_input", "\"a/b\""),
        ("run --name a --memory lots image", b"", 2, "invalid_input", "not a size"),
        ("run -f spec.toml --init", saved, 2, "invalid_input", "cannot be used with"),
        (
            "run -f spec.toml",
            b"name = \"a\"\nimgae = \"b\"\n",
            2,
            "invalid_input",
            "line 2: unknown field `imgae`",
        ),
        ("run -f spec.toml", b"\xff\xfe", 2, "invalid_input", "not UTF-8"),
        ("run -f spec.toml", &huge, 2, "invalid_input", "limit of 4 MiB"),
        ("run -f missing.toml", b"", 2, "invalid_input", "missing.toml"),
        ("run -f - --pull never", saved, 4, "unreachable", "no.sock"),
        ("run -f spec.toml -p 80", saved, 2, "invalid_input", "cannot be used with"),
        ("run --name a -p 80 image", b"", 2, "invalid_input", "need the network bridge"),
        ("list -l a=b,c~(", b"", 2, "invalid_input", "at character 7"),
        (
            "run --name a --network bridge --egress-allow 10.0.0.0/33 image",
            b"",
            2,
            "invalid_input",
            "\"10.0.0.0/33\" is not CIDR",
        ),
        ("run --name a --network host --egress public image", b"", 2, "invalid_input", "egress"),
        ("run --name a --ttl 3fortnights image", b"", 2, "invalid_input", "--ttl"),
        (
            "run -f spec.toml",
            b"name = 'a'\nimage = 'b'\nidle_timeout = 'soon'",
            2,
            "invalid_input",
            "line 3",
        ),
        (
            "run -f spec.toml",
            b"name = 'a'\nimage = 'b'\negress_allow = ['db:80']",
            2,
            "invalid_input",
            "line 3",
        ),
        ("run --name a -p 80-90 image", b"", 2, "invalid_input", "not a port"),
        ("run --name a --add-host db image", b"", 2, "invalid_input", "HOST:IP"),
        ("run --name a --cap-add FLY image", b"", 2, "invalid_input", "not a Linux capability"),
        ("run --name a --security-opt label=x image", b"", 2, "invalid_input", "seccomp=PROFILE"),
        ("run --name a --secret key:mode=9 image", b"", 2, "invalid_input", "\"mode=9\""),
        ("run --name a --add-file key image", b"", 2, "invalid_input", "SRC:DST"),
        ("run --name a --readiness 80 image", b"", 2, "invalid_input", "tcp:PORT"),
        ("run --name a --health-retries 1 image", b"", 2, "invalid_input", "--health-cmd"),
        ("run --name a --entrypoint= image", b"", 2, "invalid_input", "needs a command"),
        ("stop --if-id= a", b"", 2, "invalid_input", "`id`"),
        ("rm --if-id 1 a b", b"", 2, "invalid_input", "one NAME"),
        ("rm --if-id 1 --all", b"", 2, "invalid_input", "cannot be used with"),
        ("exec a true", b"", 4, "unreachable", "no.sock"),
        ("exec -w here a true", b"", 2, "invalid_input", "absolute path"),
        ("exec --env-file spec.toml a true", b"A=1\nmy key=hunter2", 2, "invalid_input", "line 2"),
        ("logs --since yesterday a", b"", 2, "invalid_input", "like 10m"),
        ("logs --tail some a", b"", 2, "invalid_input", "or all"),
        ("cp here there", b"", 2, "invalid_input", "exactly one"),
        ("cp a:/here b:/there", b"", 2, "invalid_input", "exactly one"),
        ("cp a: there", b"", 2, "invalid_input", "NAME:PATH"),
        ("pull a?b", b"", 2, "invalid_input", "not an image name"),
        ("pull -u me image", b"", 2, "invalid_input", "--password-stdin"),
        ("pull -u me --password=hunter2 image", b"", 2, "invalid_input", "--password-stdin"),
        ("pull -u me --password-stdin image", b"\r\n", 2, "invalid_input", "is empty"),
        ("pull -u me --password-stdin image", &huge, 2, "invalid_input", "longer than"),
        ("pull -u me --password-stdin image", b"hunter2\n", 4, "unreachable", "no.sock"),
        ("doctor --runtime ssh://me:hunter2@example.invalid", b"", 2, "invalid_input", "Unix"),
        ("doctor --require flight", b"", 2, "invalid_input", "not a capability"),
        ("conformance --filter nonsense", b"", 2, "invalid_input", "no scenario matches"),
        ("conformance --backend lxc", b"", 2, "invalid_input", "no backend"),
        ("conformance --report out.txt", b"", 2, "invalid_input", "must end in"),
    ] {
        let (code, stdout, stderr) = ctl(&format!("--json {arguments}"), spec).unwrap();
        let error = &serde_json::from_str::<Value>(&stderr).unwrap()["error"];
        assert_eq!(
            (code, stdout.as_str(), error["kind"].as_str()),
            (Some(status), "", Some(kind)),
            "{arguments}"
        );
        assert!(error["message"].as_str().unwrap().contains(named), "{arguments}: {error}");
        assert!(!stderr.contains("hunter2"), "{arguments}: {error}");
    }
}

#[test]
fn text_from_a_file_or_an_argument_cannot_drive_the_terminal() {
    for arguments in ["run -f spec.toml", "run --name a --cpus \u{9b}2J image"] {
        let (_, stdout, stderr) = ctl(arguments, b"\"\\u009b2J\" = 1\n").unwrap();
        assert!(
            stderr.contains("\\u009b2J") && !(stdout + &stderr).contains('\u{9b}'),
            "{stderr:?}"
        );
    }
}

#[test]
fn a_closed_pipe_is_met_in_silence() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, status) in [
        ("completions bash", 0),
        ("schema spec", 0),
        ("run --help", 0),
        ("conformance --list", 0),
        ("doctor", 4),
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let (code, _, stderr) = outcome(command(folder.path(), arguments).stdout(closed)).unwrap();
        assert_eq!((code, &*stderr), (Some(status), ""), "{arguments}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = ctl("completions bash", b"").unwrap().1;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("script"), script).unwrap();
    let typing = r#"
        . ./script
        COMP_WORDS=(sandboxctl doc) COMP_CWORD=1; _sandboxctl sandboxctl doc sandboxctl
        echo "${COMPREPLY[@]}"
        COMP_WORDS=(sandboxctl run --pids) COMP_CWORD=2; _sandboxctl sandboxctl --pids run
        echo "${COMPREPLY[@]}"
    "#;
    let (_, stdout, stderr) =
        outcome(Command::new("bash").current_dir(&folder).args(["-c", typing])).unwrap();
    assert_eq!(stdout, "doctor\n--pids-limit\n", "{stderr}");
}

#[test]
fn the_reference_names_every_command_and_flag() {
    let reference = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cli.md");
    let reference = std::fs::read_to_string(reference).unwrap();
    let known: Vec<_> = reference.split(|c: char| !c.is_alphanumeric() && c != '-').collect();
    let help = ctl("--help", b"").unwrap().1;
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands =
        commands.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let commands: Vec<_> = commands.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"doctor"), "{help}");
    for name in commands.into_iter().filter(|name| *name != "help") {
        let help = ctl(&format!("{name} --help"), b"").unwrap().1;
        let words = help.split(|c: char| !c.is_alphanumeric() && c != '-');
        for word in words.filter(|word| word.starts_with("--")).chain([name]) {
            assert!(known.contains(&word), "docs/cli.md lacks {word}, of {name}");
        }
    }
}

#[test]
fn the_doctor_names_each_variable_that_leads_nowhere_with_its_fix() {
    let folder = tempfile::tempdir().unwrap();
    drop(std::os::unix::net::UnixListener::bind(folder.path().join("dead.sock")).unwrap());
    let mut doctor = command(folder.path(), "doctor");
    // With these set, no usual socket is tried.
    doctor
        .env("DOCKER_HOST", format!("unix://{}/no.sock", folder.path().display()))
        .env("CONTAINER_HOST", folder.path().join("dead.sock"))
        .env("CONTAINERD_ADDRESS", "tcp://me:hunter2@example.invalid")
        .env_remove("SANDBOX_RUNTIME");
    let (code, text, _) = outcome(&mut doctor).unwrap();
    let (_, json, _) = outcome(doctor.arg("--json")).unwrap();
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((code, &report["ok"], &report["runtime"]), (Some(4), &false.into(), &Value::Null));
    assert_eq!(report["candidates"].as_array().unwrap().len(), 3);
    for (number, (message, fix)) in [
        ("no.sock does not exist", "systemctl start docker"),
        ("nothing is listening", "podman.socket"),
        ("tcp:// addresses are not supported", "set CONTAINERD_ADDRESS to a Unix socket"),
    ]
    .into_iter()
    .enumerate()
    {
        let problem = &report["problems"][number];
        assert!(problem["message"].as_str().unwrap().contains(message), "{problem}");
        assert!(problem["fix"].as_str().unwrap().contains(fix), "{problem}");
        assert!(text.contains(message) && text.contains(fix), "{text}");
    }
    assert!(!(text + &json).contains("hunter2") && !folder.path().join("state").exists());
}

#[test]
fn the_simulation_is_named_as_one_in_every_report() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["json", "xml", "md"]
        .map(|extension| folder.path().join("report").with_extension(extension));
    let reports: String =
        files.iter().map(|file| format!(" --report {}", file.display())).collect();
    let (code, stdout, _) =
        ctl(&format!("conformance --backend memory --filter kill-host{reports}"), b"").unwrap();
    assert_eq!(code, Some(0));
    let texts = files.map(|file| std::fs::read_to_string(file).unwrap());
    for text in texts.iter().chain([&stdout]) {
        assert!(text.contains("memory (simulated)") && text.contains("kill-host"), "{text}");
    }
    assert_eq!(serde_json::from_str::<Value>(&texts[0]).unwrap()["results"][0]["outcome"], "pass");
}
