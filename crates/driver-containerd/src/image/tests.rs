//! The registry client against servers on the loopback address that follow a script.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use sandbox_driver_api::Credentials;
use sandbox_driver_core::backend::Reference;

use super::hosts;
use super::registry::Registry;

/// Gives each of its replies to one request, and keeps the requests. `SELF` is its own URL.
struct Server {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn new(replies: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, requests) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
        let replies: Vec<_> = replies.iter().map(|reply| reply.replace("SELF", &url)).collect();
        let seen = requests.clone();
        std::thread::spawn(move || {
            for (reply, client) in replies.into_iter().zip(listener.incoming()) {
                let (mut client, mut request) = (BufReader::new(client.unwrap()), String::new());
                while client.read_line(&mut request).unwrap() > 2 {}
                let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
                let length = length.map_or(0, |length| length.parse().unwrap());
                (&mut client).take(length).read_to_string(&mut request).unwrap();
                seen.lock().unwrap().push(request);
                let (head, body) = reply.split_once("\n\n").unwrap_or((&reply, ""));
                let head = head.replace('\n', "\r\n");
                write!(client.get_mut(), "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n{body}")
                    .unwrap();
            }
        });
        Self { url, requests }
    }

    fn request(&self, number: usize) -> String {
        self.requests.lock().unwrap()[number].clone()
    }
}

fn registry(
    hosts_toml: &str,
    credentials: Option<Credentials>,
) -> sandbox_driver_api::Result<Registry> {
    let (folder, image) = (tempfile::tempdir().unwrap(), Reference::new("r.test:5000/team/web:1"));
    std::fs::create_dir(folder.path().join("r.test_5000_")).unwrap();
    std::fs::write(folder.path().join("r.test_5000_/hosts.toml"), hosts_toml).unwrap();
    Ok(Registry::new(hosts::of(&image, &[folder.path().to_owned()])?, &image, credentials))
}

const CHALLENGE: &str = "401 No\nWWW-Authenticate: Bearer realm=\"SELF/token\",service=\"s\"";

#[tokio::test]
async fn mirrors_come_first_in_their_order_and_get_no_login() {
    let [blobs_only, mirror, origin] = [
        Server::new(&[]),
        Server::new(&["401 No\nWWW-Authenticate: Basic realm=\"x\""]),
        Server::new(&[CHALLENGE, "200 OK\n\n{\"access_token\": \"short\"}", "200 OK\n\n{}"]),
    ];
    let hosts = format!(
        "\u{feff}server = '{}'\r\n[host.'{}']\r\ncapabilities = ['pull']\r\n\
         [host.'{}/cache']\r\noverride_path = true\r\nheader = {{ x-team = 'a' }}\r\n",
        origin.url, blobs_only.url, mirror.url
    );
    let login = Credentials::new("me", "").identity_token("long");
    assert_eq!(registry(&hosts, Some(login)).unwrap().manifest("1").await.unwrap(), b"{}");
    let asked = mirror.request(0);
    assert!(asked.starts_with("GET /cache/team/web/manifests/1?ns=r.test%3A5000 "), "{asked}");
    assert!(asked.contains("x-team: a") && !asked.contains("authorization"));
    let token = origin.request(1);
    assert!(token.starts_with("POST /token") && token.contains("refresh_token=long"), "{token}");
    assert!(token.contains("scope=repository%3Ateam%2Fweb%3Apull&service=s"), "{token}");
    assert!(origin.request(2).contains("authorization: Bearer short"));
}

#[tokio::test]
async fn a_download_is_tried_again_and_goes_on_where_it_broke() {
    let server = Server::new(&[
        "503 Busy",
        "200 OK\nContent-Length: 10\n\n0123",
        "206 Part\nContent-Length: 6\n\n45",
        "200 OK\n\n0123456789 and more",
    ]);
    let registry = Arc::new(registry(&format!("server = '{}'", server.url), None).unwrap());
    let chunks: Vec<_> = registry.blob("sha256:0", 10).try_collect().await.unwrap();
    assert_eq!(chunks.concat(), b"0123456789");
    assert!(
        server.request(2).contains("range: bytes=4-")
            && server.request(3).contains("range: bytes=6-")
    );
}

#[tokio::test]
async fn a_lasting_failure_is_named_and_not_tried_again() {
    for (reply, version, cause) in [
        ("404 No\n\n{\"errors\": [{\"message\": \"manifest unknown\"}]}", "1", "manifest unknown"),
        ("200 OK\nContent-Length: 99999999999", "1", "limit of 16 MiB"),
        ("200 OK\n\n{}", "sha256:00", "another digest"),
    ] {
        let server = Server::new(&[reply]);
        let registry = registry(&format!("server = '{}'", server.url), None).unwrap();
        let error = registry.manifest(version).await.unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_says_nothing_is_given_up() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let hosts = format!("server = 'http://{}'", silent.local_addr().unwrap());
    let error = registry(&hosts, None).unwrap().manifest("1").await.unwrap_err();
    assert!(
        error.message().contains("timed out") || error.message().contains("elapsed"),
        "{error}"
    );
}

#[test]
fn a_fault_in_the_settings_is_named() {
    for (hosts, cause) in
        [("\nserver = 5", "hosts.toml, line 2"), ("ca = 'absent.crt'", "absent.crt")]
    {
        let error = registry(hosts, None).err().unwrap();
        assert!(
            error.message().contains(cause) && error.message().contains("r.test_5000_"),
            "{error}"
        );
    }
}
