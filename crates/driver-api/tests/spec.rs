//! Specs as people write them.

use std::time::Duration;

use sandbox_driver_api::*;

fn refusal(text: &str) -> String {
    let error = SandboxSpec::from_toml(text).expect_err("the spec is invalid");
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    error.to_string()
}

#[test]
fn a_file_with_a_bom_and_crlf_reads_like_a_clean_one() {
    let clean = "name = \"web\"\nimage = \"busybox\"\ncommand = [\"a b\"]\nmemory = \"512M\"\n";
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n").replace("512M", "512Mi"));
    let expected = ContainerSpec::new("busybox").command(["a b"]).memory(ByteSize::mib(512));
    assert_eq!(SandboxSpec::from_toml(clean).unwrap(), SandboxSpec::new("web", expected));
    assert_eq!(SandboxSpec::from_toml(&saved).unwrap(), SandboxSpec::from_toml(clean).unwrap());
}

#[test]
fn an_unknown_key_is_refused_by_name_and_line_at_any_depth() {
    for (rest, line) in [
        ("imgae = 1", 3),
        ("[anchor]\nimgae = 1", 4),
        ("[readiness]\ntcp = 80\nimgae = 1", 5),
        ("[[volumes]]\nsource = \"aa\"\ntarget = \"/a\"\nimgae = 1", 6),
    ] {
        let message = refusal(&format!("name = \"a\"\nimage = \"b\"\n{rest}\n"));
        assert!(message.starts_with(&format!("line {line}: unknown field `imgae`")), "{message}");
    }
}

#[test]
fn a_full_spec_survives_json() {
    let spec = SandboxSpec::from_toml(
        r#"
        name = "pod"
        network = "host"
        restart = "on-failure"
        labels = { "a b" = "c\"d" }
        anchor = { image = "pause", share = ["net", "pid"] }
        [[containers]]
        name = "web"
        image = "busybox"
        volumes = ["data:/data", { source = "/srv/a:b", target = "/srv", read_only = true }]
        readiness = { http = { port = 80 }, period = "250ms" }
        [[containers]]
        name = "side"
        image = "busybox"
        liveness = { exec = ["true"], failure_threshold = 1 }
        "#,
    )
    .unwrap();
    let web = &spec.containers[0];
    assert_eq!(web.volumes[1], Mount::bind("/srv/a:b", "/srv").read_only(true));
    assert_eq!(web.readiness, Some(Probe::http(80, "/").period(Duration::from_millis(250))));
    let json = serde_json::to_string(&spec).unwrap();
    assert_eq!(serde_json::from_str::<SandboxSpec>(&json).unwrap(), spec);
}

#[test]
fn each_invalid_field_is_named() {
    for (rest, named) in [
        ("memory = \"1m\"", "below the minimum of 6MiB"),
        ("memory = \"lots\"", "\"lots\" is not a size"),
        ("network = \"a b\"", "network name \"a b\""),
        ("command = []", "command is empty"),
        ("volumes = [\"../x:/x\"]", "bind source"),
        ("volumes = [\"aa:/x/../..\"]", "volume target"),
        ("volumes = [\"aa:/x\", \"bb:/x/\"]", "two volumes"),
        ("labels = { \"sandbox-driver.owner\" = \"x\" }", "reserved prefix"),
        ("readiness = { tcp = 1, exec = [\"a\"] }", "exactly one of"),
        ("liveness = { http = { port = 1, path = \"/a\\r\\nb\" } }", "liveness: the path"),
        ("init = true\nanchor = { share = [\"pid\"] }", "init needs"),
        ("[[containers]]\nimage = \"c\"", "image belongs inside each container"),
    ] {
        let message = refusal(&format!("name = \"a\"\nimage = \"b\"\n{rest}\n"));
        assert!(message.contains(named), "{rest}: {message}");
    }
}

#[test]
fn an_error_quotes_only_the_start_of_a_long_text() {
    let spec = SandboxSpec::new("web", ContainerSpec::new("b").apparmor("é".repeat(2000)));
    let error = spec.validate().unwrap_err();
    assert_eq!(error.message().matches('é').count(), 200, "{error}");
}

#[test]
fn names_are_refused_past_63_characters_or_with_other_text() {
    let named = |name: &str| SandboxSpec::new(name, ContainerSpec::new("b")).validate();
    assert!(named("a").is_ok() && named(&"a".repeat(63)).is_ok());
    for name in ["", "-a", "a/b", "a b", "é", &"a".repeat(64)] {
        assert!(named(name).is_err(), "{name:?}");
    }
}

#[test]
fn env_values_stay_out_of_debug_output_and_errors() {
    let container = ContainerSpec::new("b").env("TOKEN", "hunter2\0");
    let spec = SandboxSpec::new("a", container);
    let syntax = refusal("name = \"a\"\nenv = { TOKEN = \"hunter2 }\n");
    let mistyped = refusal("name = \"a\"\ncommand = \"login hunter2\"\n");
    assert_eq!(mistyped, "line 2: found string, expected a sequence");
    let shown = format!("{spec:?} {} {syntax}", spec.validate().unwrap_err());
    assert!(shown.contains("TOKEN") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn sizes_and_signals_parse_in_their_usual_spellings() {
    for text in ["1536m", "1536 MB", "1536MiB", "1.5g", "1610612736"] {
        assert_eq!(text.parse::<ByteSize>().unwrap(), ByteSize::mib(1536), "{text}");
    }
    for text in ["", "m", "-1m", "inf", "1x", "99999999999t"] {
        assert!(text.parse::<ByteSize>().is_err(), "{text}");
    }
    for (text, number) in [("9", 9), ("kill", 9), ("SIGTERM", 15), ("SIGRTMIN+3", 37)] {
        assert_eq!(text.parse::<Signal>().unwrap().number(), number);
    }
    assert!("0".parse::<Signal>().is_err() && "SIGNOPE".parse::<Signal>().is_err());
}

#[test]
fn a_cr_stays_out_of_a_multi_line_content_and_of_an_env_value() {
    let clean =
        "name = 'a'\nimage = 'b'\n[[files]]\ntarget = '/f'\ncontent = \'\'\'\none\ntwo\n\'\'\'\n";
    let spec = SandboxSpec::from_toml(&clean.replace('\n', "\r\n")).unwrap();
    assert_eq!(spec.containers[0].files, [File::new("/f", "one\ntwo\n")]);
    let env = Env::from_file_text("A=1\r\nB=2\rC=3\r", |_| None).unwrap();
    assert_eq!(env.entries(), ["A=1", "B=2", "C=3"]);
}

#[test]
fn a_decimal_mode_is_refused_unless_it_makes_sense_as_it_stands() {
    let spec = |list: &str, mode: &str| {
        let content = if list == "files" { ", content = ''" } else { "" };
        format!("name = 'a'\nimage = 'b'\n{list} = [{{ target = '/f', mode = {mode}{content} }}]")
    };
    for digits in ["400", "440", "444", "500", "555", "600", "644", "700", "755", "777", "1777"] {
        let fix = format!("line 3: the mode {digits} is a decimal number: write 0o{digits} or \"");
        for list in ["files", "tmpfs"] {
            assert!(refusal(&spec(list, digits)).starts_with(&fix), "{list} {digits}");
        }
    }
    for bits in [0, 0o400, 0o440, 0o444, 0o500, 0o555, 0o600, 0o644, 0o660, 0o755, 0o777, 0o1777] {
        for written in [format!("{bits}"), format!("{bits:#o}"), format!("'{bits:o}'")] {
            let read = SandboxSpec::from_toml(&spec("tmpfs", &written)).unwrap();
            assert_eq!(read.containers[0].tmpfs[0].mode, Some(bits), "{written}");
        }
    }
}
