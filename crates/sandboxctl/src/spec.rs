//! Specs from flags and files.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sandbox_driver::{Env, Error, Result, SandboxSpec, limits};

use crate::args::Run;
use crate::output::Output;

pub(crate) fn for_run(run: Run) -> Result<SandboxSpec> {
    let mut spec = match &run.file {
        Some(path) => read(path)?,
        None => {
            let mut spec = run.flags.into_spec()?;
            spec.resolve_paths(&absolute(Path::new("."))?);
            spec
        }
    };
    spec.name = run.name.unwrap_or(spec.name);
    spec.pull = run.pull.unwrap_or(spec.pull);
    spec.validate()?;
    Ok(spec)
}

/// Relative paths start in the file's folder, or for a pipe in the working directory.
pub(crate) fn read(path: &Path) -> Result<SandboxSpec> {
    let piped = path == Path::new("-");
    let parse = || {
        let text = if piped { text(Ok(io::stdin())) } else { text(File::open(path)) }?;
        let in_folder = !piped && path.is_file() && !path.starts_with("/dev");
        let folder = path.parent().filter(|_| in_folder).unwrap_or(Path::new(""));
        SandboxSpec::from_toml_in(&text, &absolute(&Path::new(".").join(folder))?)
    };
    parse().map_err(|error| error.context(path.display()))
}

/// Prints a spec. With its secrets, that is a file that `run` and `replace` read.
pub(crate) fn print(
    mut spec: SandboxSpec,
    with_secrets: bool,
    output: Output,
) -> crate::output::Result<()> {
    let mut hidden = 0;
    for container in spec.containers.iter_mut().filter(|_| !with_secrets) {
        hidden += container.files.iter_mut().filter_map(|file| file.content.take()).count();
        hidden += container.env.len();
        container.env.values_mut().for_each(|value| "(hidden)".clone_into(value));
    }
    if hidden > 0 {
        output
            .hint("its variables and files are shown without their content: --secrets prints that");
    }
    let text = toml::to_string(&spec).map_err(io::Error::other)?;
    output.print(&spec, |_| text.trim_end().to_owned())
}

/// An env file, for a call that takes only variables.
pub(crate) fn read_env(path: &Path) -> Result<Env> {
    let parse = || Env::from_file_text(&text(File::open(path))?, |key| std::env::var(key).ok());
    parse().map_err(|error| error.context(path.display()))
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path)
        .map_err(|error| Error::invalid(format!("cannot find the working directory: {error}")))
}

fn text(source: io::Result<impl Read>) -> Result<String> {
    let mut bytes = Vec::new();
    // One byte past the limit is enough to refuse a file of any size.
    let read = source
        .and_then(|source| source.take(limits::SPEC_BYTES as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::invalid(error.to_string()))? > limits::SPEC_BYTES {
        let limit = limits::SPEC_BYTES >> 20;
        return Err(Error::invalid(format!("it is larger than the limit of {limit} MiB")));
    }
    String::from_utf8(bytes).map_err(|_| Error::invalid("it is not UTF-8 text"))
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::args::{Cli, Command};

    fn from_flags(flags: &str) -> SandboxSpec {
        let words = flags.split_whitespace().map(|word| if word == "''" { "" } else { word });
        let cli = Cli::try_parse_from(["sandboxctl", "run"].into_iter().chain(words)).unwrap();
        let Command::Run(run) = cli.command else { unreachable!() };
        for_run(*run).unwrap()
    }

    fn from_toml(text: &str) -> SandboxSpec {
        SandboxSpec::from_toml_in(text, &std::env::current_dir().unwrap()).unwrap()
    }

    #[test]
    fn the_grammar_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_field_of_a_spec_has_a_flag_that_sets_it() {
        let confined = from_flags(
            "--name web -d --no-guest --pull never -l a=b --network bridge -p 8080:80 -p 53/udp -h box
             --add-host db:10.0.0.2 --add-host six=[::1] --dns 10.0.0.1 --dns-search lan
             --oci-runtime runsc --restart unless-stopped --anchor-image pause --share net
             --entrypoint sh -e A=b=c -e NEVER_SET --env-file vars -u app:100
             -w /work -t --init --stop-signal USR1 --stop-timeout 3 -v ./data:/data:ro
             --tmpfs /tmp:size=1m --add-file conf:/etc/conf:uid=7 --secret token --read-only
             -m 64m --cpus 1.5 --pids-limit 9 --log-size 2m --cap-add NET_RAW,MKNOD --cap-drop ALL
             --security-opt no-new-privileges --security-opt seccomp=filter.json
             --security-opt apparmor:strict --device /dev/fuse:rw --readiness http:80/up
             --liveness tcp:80 --health-interval 5s --health-timeout 4s --health-start-period 1m
             --health-retries 7 --health-successes 2 busybox -- -c true",
        );
        let pace = r#"period = "5s", timeout = "4s", start_period = "1m", failure_threshold = 7, success_threshold = 2"#;
        let expected = format!(
            r#"
            name = "web"
            pull = "never"
            guest = false
            labels = {{ a = "b" }}
            network = "bridge"
            ports = ["8080:80", "53/udp"]
            hostname = "box"
            extra_hosts = {{ db = "10.0.0.2", six = "::1" }}
            dns = ["10.0.0.1"]
            dns_search = ["lan"]
            runtime = "runsc"
            restart = "always"
            anchor = {{ image = "pause", share = ["net"] }}
            image = "busybox"
            entrypoint = ["sh"]
            command = ["-c", "true"]
            env = {{ A = "b=c" }}
            env_files = ["vars"]
            user = "app:100"
            workdir = "/work"
            tty = true
            init = true
            stop_signal = "USR1"
            stop_grace = "3s"
            volumes = ["./data:/data:ro"]
            tmpfs = ["/tmp:size=1m"]
            files = [
                {{ source = "conf", target = "/etc/conf", uid = 7 }},
                {{ source = "token", target = "/run/secrets/token", mode = 0o400 }},
            ]
            read_only = true
            memory = "64m"
            cpus = 1.5
            pids = 9
            log_size = "2m"
            cap_add = ["NET_RAW", "MKNOD"]
            cap_drop = ["ALL"]
            no_new_privileges = true
            seccomp = "filter.json"
            apparmor = "strict"
            devices = ["/dev/fuse:rw"]
            readiness = {{ http = {{ port = 80, path = "/up" }}, {pace} }}
            liveness = {{ tcp = 80, {pace} }}
            "#
        );
        assert_eq!(confined, from_toml(&expected));

        let privileged = from_flags(
            "--name web --privileged --node-selector a=b,c --toleration gpu:NoSchedule --cpu-request 0.1
             --memory-request 1m --priority-class low --service-account app --mount-token
             --pull-secret login busybox",
        );
        let expected = r#"
            name = "web"
            image = "busybox"
            privileged = true
            [pod]
            node_selector = { a = "b", c = "" }
            tolerations = ["gpu:NoSchedule"]
            cpu_request = 0.1
            memory_request = "1m"
            priority_class = "low"
            service_account = "app"
            mount_token = true
            pull_secrets = ["login"]
        "#;
        assert_eq!(privileged, from_toml(expected));
        let tenant = from_flags(
    "--name web --profile untrusted --ttl 1h --idle-timeout 90 --on-expiry delete --network bridge
     --egress public --egress-allow 10.0.0.0/8:80,::1 --security-opt no-user-namespaces --read-only=false busybox",
);
        let expected = r#"
            name = "web"
            image = "busybox"
            profile = "untrusted"
            ttl = "1h"
            idle_timeout = "90s"
            on_expiry = "delete"
            network = "bridge"
            egress = "public"
            egress_allow = ["10.0.0.0/8:80", "::1"]
            no_user_namespaces = true
            read_only = false
        "#;
        let applied = tenant.clone().with_profile_applied();
        assert!(
            applied == from_toml(expected).with_profile_applied()
                && !applied.containers[0].read_only
        );
        let set =
            &(&confined.fields_in_use() | &privileged.fields_in_use()) | &tenant.fields_in_use();
        let schema = schemars::schema_for!(SandboxSpec);
        let fields = schema.get("properties").unwrap().as_object().unwrap().keys();
        let unset: Vec<_> = fields.filter(|field| !set.contains(field.as_str())).collect();
        assert_eq!(unset, ["containers", "image", "name"]);
    }

    #[test]
    fn an_empty_entrypoint_and_a_health_command_mean_what_they_mean_to_docker() {
        let expected = r#"
            name = "web"
            image = "busybox"
            entrypoint = ["ls", "-l"]
            readiness = { exec = ["/bin/sh", "-c", "true"] }
            liveness = { exec = ["/bin/sh", "-c", "true"] }
        "#;
        let spec = from_flags("--name web --entrypoint '' --health-cmd true busybox ls -l");
        assert_eq!(spec, from_toml(expected));
    }

    #[test]
    fn the_relative_paths_of_a_file_start_in_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("spec.toml");
        std::fs::write(&file, "name = 'a'\nimage = 'b'\nenv_files = ['vars']").unwrap();
        assert_eq!(read(&file).unwrap().containers[0].env_files, [folder.path().join("vars")]);
    }
}
