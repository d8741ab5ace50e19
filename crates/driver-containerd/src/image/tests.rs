//! The registry client against servers on the loopback address that follow a script.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use sandbox_driver_api::{Credentials, Result};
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
        Self::start(replies, None)
    }

    fn start(replies: &[&str], tls: Option<ServerConfig>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let replies: Vec<_> = replies.iter().map(|reply| reply.replace("SELF", &url)).collect();
        let (requests, tls) = (Arc::<Mutex<Vec<_>>>::default(), tls.map(Arc::new));
        let seen = requests.clone();
        std::thread::spawn(move || {
            for (reply, client) in replies.into_iter().zip(listener.incoming()) {
                let _ = match tls.clone().map(|tls| ServerConnection::new(tls).unwrap()) {
                    Some(tls) => answer(StreamOwned::new(tls, client.unwrap()), &reply, &seen),
                    None => answer(client.unwrap(), &reply, &seen),
                };
            }
        });
        Self { url, requests }
    }

    fn request(&self, number: usize) -> String {
        self.requests.lock().unwrap()[number].clone()
    }
}

fn answer(client: impl Read + Write, reply: &str, seen: &Mutex<Vec<String>>) -> io::Result<()> {
    let (mut client, mut request) = (BufReader::new(client), String::new());
    while client.read_line(&mut request)? > 2 {}
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
    let length = length.map_or(0, |length| length.parse().unwrap());
    (&mut client).take(length).read_to_string(&mut request)?;
    seen.lock().unwrap().push(request);
    let (head, body) = reply.split_once("\n\n").unwrap_or((reply, ""));
    let head = head.replace('\n', "\r\n");
    write!(client.get_mut(), "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n{body}")?;
    client.get_mut().flush()
}

/// A registry as these files in the two folders `first` and `second` describe it.
fn configured(name: &str, files: &[(&str, &str)], login: Option<Credentials>) -> Result<Registry> {
    let (top, image) =
        (tempfile::tempdir().unwrap(), Reference::new(&format!("{name}/team/web:1")));
    for (path, text) in files {
        std::fs::create_dir_all(top.path().join(path).parent().unwrap()).unwrap();
        std::fs::write(top.path().join(path), text).unwrap();
    }
    let folders = ["first", "second"].map(|folder| top.path().join(folder));
    Ok(Registry::new(hosts::of(&image, &folders)?, &image, login))
}

fn registry(hosts_toml: &str, login: Option<Credentials>) -> Result<Registry> {
    configured("r.test:5000", &[("first/r.test_5000_/hosts.toml", hosts_toml)], login)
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
async fn a_server_for_all_registries_is_told_which_is_meant_and_gets_no_login() {
    let proxy = Server::new(&[CHALLENGE, "200 OK\n\n{\"token\": \"open\"}", "200 OK\n\n{}"]);
    let (hosts, later) = (format!("server = '{}'", proxy.url), "not read");
    let files = [("first/_default/hosts.toml", &*hosts), ("second/r.test/hosts.toml", later)];
    let registry = configured("r.test", &files, Some(Credentials::new("me", "secret"))).unwrap();
    assert_eq!(registry.manifest("1").await.unwrap(), b"{}");
    assert!(proxy.request(0).contains("manifests/1?ns=r.test "), "{}", proxy.request(0));
    assert!(!proxy.request(1).contains("authorization"), "{}", proxy.request(1));
}

#[tokio::test]
async fn a_server_behind_a_redirect_is_asked_for_a_token_and_gets_no_secret() {
    let other = Server::new(&[CHALLENGE, "200 OK\n\n{\"token\": \"open\"}", "200 OK\n\n{}"]);
    let origin = Server::new(&[&format!("307 Moved\nLocation: {}/v2/x/manifests/1", other.url)]);
    let hosts = format!("server = '{}'\nheader.Authorization = 'Bearer own'", origin.url);
    let registry = registry(&hosts, Some(Credentials::new("me", "secret"))).unwrap();
    assert_eq!(registry.manifest("1").await.unwrap(), b"{}");
    assert!(origin.request(0).contains("authorization: Bearer own"));
    assert!(!(other.request(0) + &other.request(1)).contains("authorization"));
    let asked = other.request(2);
    assert!(asked.starts_with("GET /v2/x/") && asked.contains("Bearer open"), "{asked}");
    assert!(!asked.contains("Bearer own"), "{asked}");
}

#[tokio::test]
async fn both_sides_prove_who_they_are_with_no_default_provider() {
    let [own, client] = ["127.0.0.1", "client"]
        .map(|name| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap());
    let serve = || {
        let mut clients = RootCertStore::empty();
        clients.add(client.cert.der().clone()).unwrap();
        #[allow(deprecated, reason = "the client has this provider too")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone());
        let tls =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let tls = tls.unwrap().with_client_cert_verifier(clients.build().unwrap());
        let key = own.signing_key.serialize_der().try_into().unwrap();
        let tls = tls.with_single_cert(vec![own.cert.der().clone()], key).unwrap();
        Server::start(&["200 OK\nContent-Length: 2\n\n{}"], Some(tls))
    };
    let (ca, cert, key) = (own.cert.pem(), client.cert.pem(), client.signing_key.serialize_pem());
    let files = [
        ("first/_default/ca.crt", &*ca),
        ("first/_default/me.cert", &cert),
        ("first/_default/me.key", &key),
    ];
    for (trust, is_trusted) in [("ca = 'ca.crt'", true), ("skip_verify = true", true), ("", false)]
    {
        let hosts =
            format!("server = '{}'\nclient = [['me.cert', 'me.key']]\n{trust}", serve().url);
        let files = [&files[..], &[("first/_default/hosts.toml", &hosts)]].concat();
        match configured("r.test", &files, None).unwrap().manifest("1").await {
            Ok(_) => assert!(is_trusted),
            Err(error) => {
                assert!(!is_trusted && error.message().contains("certificate"), "{error}")
            }
        }
    }
    // Without a `hosts.toml` the files count by their names.
    let registry = configured(serve().url.trim_start_matches("https://"), &files, None).unwrap();
    assert_eq!(registry.manifest("1").await.unwrap(), b"{}");
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[tokio::test]
async fn a_handshake_that_breaks_off_is_tried_again() {
    let (origin, mirror) =
        (Server::new(&["404 No", "200 OK\n\n{}"]), TcpListener::bind("127.0.0.1:0").unwrap());
    let hosts =
        format!("server = '{}'\n[host.'https://{}']", origin.url, mirror.local_addr().unwrap());
    std::thread::spawn(move || {
        mirror.incoming().take(2).for_each(|client| _ = client.unwrap().read(&mut [0]))
    });
    assert_eq!(registry(&hosts, None).unwrap().manifest("1").await.unwrap(), b"{}");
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
fn a_fault_in_the_settings_is_named_without_its_secret() {
    for (hosts, cause) in [
        ("\nserver = 5", "hosts.toml, line 2"),
        ("ca = 'absent.crt'", "absent.crt"),
        ("header = 'Authorization: s3cret'", "line 1: expected a map"),
        ("[host.'https://s3cret@mirror.test']", "has a login"),
    ] {
        let error = registry(hosts, None).err().unwrap();
        let says = |text| error.message().contains(text);
        assert!(says(cause) && says("r.test_5000_") && !says("s3cret"), "{error}");
    }
}
