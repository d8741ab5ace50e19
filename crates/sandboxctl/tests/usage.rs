//! The command line, where it needs no daemon.

use std::process::Command;

use serde_json::Value;

/// Runs sandboxctl against a socket that does not exist, with `spec` as the file `spec.toml`.
fn ctl(arguments: &str, spec: &[u8]) -> std::io::Result<(Option<i32>, String, String)> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("spec.toml"), spec)?;
    let output = Command::new(env!("CARGO_BIN_EXE_sandboxctl"))
        .current_dir(&folder)
        .env("SANDBOX_RUNTIME", format!("docker://{}/no.sock", folder.path().display()))
        .env("SANDBOX_STATE", folder.path().join("state"))
        .args(arguments.split(' '))
        .output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok((output.status.code(), text(&output.stdout), text(&output.stderr)))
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
    }
}

#[test]
fn text_from_a_file_cannot_drive_the_terminal() {
    let (_, _, stderr) = ctl("run -f spec.toml", b"\"\\u001b[2J\" = 1\n").unwrap();
    assert!(stderr.contains("\\u001b[2J") && !stderr.contains('\u{1b}'), "{stderr:?}");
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
