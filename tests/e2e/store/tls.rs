//! `rediss://`: passwords and certificates.

use std::{fs, process::Command};

use didbot_serve::write_meter::WriteMeter;
use futures_util::future::join_all;
use tempfile::TempDir;

use crate::{
    harness::{
        program::{Program, access_token, free_port},
        redis::{REDIS, Redis, THIRDS, VALKEY},
    },
    proxy::{ALICE, CREATE, client, echo, post, stand_in, status::health, until},
};

/// The user that the manual sets up.
fn user(password: &str) -> String {
    let manual = include_str!("../../../docs/store.md");
    let line = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    line.replace("PASSWORD", password)
}

/// Writes `NAME.key`, and `NAME.pem`, a self-signed certificate for `host`.
fn make_certificate(dir: &TempDir, name: &str, host: &str) {
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName={host} -addext basicConstraints=CA:FALSE \
         -keyout {name}.key -out {name}.pem"
    );
    let made = Command::new("openssl").args(request.split(' ')).current_dir(dir).output();
    assert!(made.unwrap().status.success());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_password_that_the_store_echoes_is_not_logged() {
    let redis = Redis::start_with(REDIS, "--rename-command AUTH LOGIN");
    let config = format!("store.url = 'redis://:hunter2@127.0.0.1:{}'", redis.port);
    let proxy = Program::serve(&config, &stand_in(echo()).await);
    until("it is logged", async || proxy.log().contains("the store is down")).await;
    assert!(!proxy.log().contains("hunter2"), "{}", proxy.log());
}

#[tokio::test]
#[ignore = "needs redis-server, valkey-server and openssl"]
async fn tls_needs_the_right_password_and_a_trusted_certificate_and_logs_no_password() {
    let (dir, upstream) = (TempDir::new().unwrap(), stand_in(echo()).await);
    for name in ["ours", "theirs"] {
        make_certificate(&dir, name, "IP:127.0.0.1");
    }
    for program in [REDIS, VALKEY] {
        let (port, dir) = (free_port(), dir.path().display());
        let options = format!(
            "--tls-port {port} --tls-auth-clients no \
             --tls-cert-file {dir}/ours.pem --tls-key-file {dir}/ours.key"
        );
        let redis = Redis::start_with(program, &options);
        redis.run::<()>(&user("hunter2@/"));
        let serve = |login: &str, trusted: &str| {
            let mut command = Program::command();
            command.env("STORE", format!("rediss://{login}@127.0.0.1:{port}/2"));
            command.env("SSL_CERT_FILE", format!("{dir}/{trusted}.pem")).env("RUST_LOG", "trace");
            let config = "store = { url_env = 'STORE', timeout = '20s', on_failure = 'refuse' }
                windows.one = { limit = 1, period = '1h', routes = ['createRecord'] }
                proxy.admin_listen = '127.0.0.1:0'";
            Program::serve_with(command, config, &upstream)
        };
        let assert_gives = async |proxy: Program, status: u16, logged: &str| {
            assert_eq!(post(&proxy, CREATE, ALICE).send().await.unwrap().status(), status);
            until(logged, async || proxy.log().contains(logged)).await;
            assert_eq!(health(&proxy).await["store"] == "down", status == 503);
            assert!(!proxy.log().contains("hunter"), "{}", proxy.log());
        };
        assert_gives(serve("didbot:hunter2%40%2F", "ours"), 200, "the store is up").await;
        assert_gives(serve("didbot:hunter2%40%2F", "theirs"), 503, "certificate").await;
        assert_gives(serve("didbot:hunter3", "ours"), 503, "WRONGPASS").await;
        redis.run::<()>("CONFIG SET requirepass hunter4");
        assert_gives(serve(":hunter4", "ours"), 429, "the store is up").await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn a_node_that_announces_an_address_needs_a_certificate_for_it_or_for_the_name_in_the_url() {
    let temporary = TempDir::new().unwrap();
    let dir = temporary.path().display();
    let hosts =
        [("name", "DNS:localhost"), ("address", "IP:127.0.0.1"), ("other", "DNS:other.test")];
    let trusted = hosts.map(|(name, host)| {
        make_certificate(&temporary, name, host);
        fs::read_to_string(format!("{dir}/{name}.pem")).unwrap()
    });
    fs::write(format!("{dir}/trusted.pem"), trusted.concat()).unwrap();
    let nodes = hosts.map(|(name, _)| {
        let options = format!(
            "--tls-port {} --tls-cluster yes --tls-auth-clients no --cluster-announce-ip 127.0.0.1 \
             --tls-cert-file {dir}/{name}.pem --tls-key-file {dir}/{name}.key \
             --tls-ca-cert-file {dir}/trusted.pem",
            free_port()
        );
        Redis::cluster_node_with(REDIS, &options)
    });
    Redis::join(&nodes, &THIRDS);

    let (_, port): (String, u16) = nodes[0].run("CONFIG GET tls-port");
    let config = format!(
        "writes.ops_per_hour = 1
         store = {{ url = 'rediss://localhost:{port}', timeout = '20s', on_failure = 'refuse' }}"
    );
    let mut command = Program::command();
    command.env("SSL_CERT_FILE", format!("{dir}/trusted.pem"));
    let (proxy, client) =
        (Program::serve_with(command, &config, &stand_in(echo()).await), client());
    let write = async |n| {
        let request = client.post(format!("{}{CREATE}", proxy.url));
        let request = request.bearer_auth(access_token(&format!("did:plc:{n}")));
        usize::from(request.send().await.unwrap().status() == 200)
    };
    let admitted = async || join_all((0..30).map(write)).await.iter().sum::<usize>();

    let served = admitted().await;
    let keys = nodes.each_ref().map(|node| node.run::<usize>("DBSIZE"));
    assert!(keys[0] > 0 && keys[1] > 0 && served < 30, "{keys:?}: {}", proxy.log());
    assert_eq!((keys[0] + keys[1], keys[2]), (served, 0));
    until("it is logged", async || proxy.log().contains("certificate")).await;

    nodes[2]
        .run::<()>(&format!("CONFIG SET tls-cert-file {dir}/name.pem tls-key-file {dir}/name.key"));
    until("every node serves", async || admitted().await == 30).await;
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn a_server_that_asks_for_a_client_certificate_gets_the_one_that_is_in_the_file_now() {
    let (temporary, upstream, port) =
        (TempDir::new().unwrap(), stand_in(echo()).await, free_port());
    let dir = temporary.path().display();
    for name in ["server", "client", "renewed"] {
        make_certificate(&temporary, name, "IP:127.0.0.1");
    }
    let options = format!(
        "--tls-port {port} --tls-ca-cert-file {dir}/renewed.pem \
         --tls-cert-file {dir}/server.pem --tls-key-file {dir}/server.key"
    );
    let _redis = Redis::start_with(REDIS, &options);
    let config = format!(
        "[store]
         url = 'rediss://127.0.0.1:{port}'
         tls_cert_file = '{dir}/client.pem'
         tls_key_file = '{dir}/client.key'
         timeout = '20s'
         on_failure = 'refuse'"
    );
    let mut command = Program::command();
    command.env("SSL_CERT_FILE", format!("{dir}/server.pem"));
    let proxy = Program::serve_with(command, &config, &upstream);
    let write = async || post(&proxy, CREATE, ALICE).send().await.unwrap().status();
    assert_eq!(write().await, 503);
    for kind in ["pem", "key"] {
        fs::rename(format!("{dir}/renewed.{kind}"), format!("{dir}/client.{kind}")).unwrap();
    }
    until("it is admitted", async || write().await == 200).await;
}

#[test]
#[ignore = "needs openssl"]
fn a_client_certificate_that_cannot_work_stops_the_start() {
    let temporary = TempDir::new().unwrap();
    let dir = temporary.path().display();
    for name in ["ours", "other"] {
        make_certificate(&temporary, name, "IP:127.0.0.1");
    }
    let port = free_port();
    let start = |scheme, certificate, key| {
        let config = format!(
            "store = {{ url = '{scheme}://127.0.0.1:{port}', \
             tls_cert_file = '{dir}/{certificate}', tls_key_file = '{dir}/{key}' }}"
        );
        config.parse().and_then(|config| WriteMeter::new(&config))
    };
    for (scheme, certificate, key, cause) in [
        ("redis", "ours.pem", "ours.key", "rediss://"),
        ("rediss", "absent.pem", "ours.key", "cannot read tls_cert_file"),
        ("rediss", "ours.pem", "ours.pem", "tls_key_file"),
        ("rediss", "ours.pem", "other.key", "does not go with"),
    ] {
        let error = start(scheme, certificate, key).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    start("rediss", "ours.pem", "ours.key").unwrap();
}
