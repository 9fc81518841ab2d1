//! Opens a socket to one node and logs in, over TLS if the URL says so.

use std::{
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::future::select_ok;
use redis::{AsyncConnectionConfig, RedisConnectionInfo, RedisResult, aio::MultiplexedConnection};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
    task::JoinSet,
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    },
};

use crate::write_meter::config::{ConfigError, StoreAddress, StoreSection};

/// How to reach the store's nodes.
pub(super) struct Connector {
    pub(super) address: StoreAddress,
    tls: Option<Tls>,
}

/// A socket that is logged in. It has no timeouts, as those would count this process's delays.
pub(super) struct Socket {
    pub(super) commands: MultiplexedConnection,
    /// Dropping it closes the socket.
    _driver: JoinSet<()>,
}

impl Connector {
    pub(super) fn new(section: &StoreSection) -> Result<Self, ConfigError> {
        let address = section.address()?;
        let identity = section.tls_cert_file.clone().zip(section.tls_key_file.clone());
        let tls = match (address.is_tls, identity) {
            (true, identity) => Tls::new(identity).map(Some),
            (false, None) => Ok(None),
            (false, Some(_)) => Err("tls_cert_file needs a URL that starts with rediss://".into()),
        };
        Ok(Self { address, tls: tls.map_err(|fault| ConfigError::new("store", fault))? })
    }

    pub(super) async fn connect(&self, host: &str, port: u16) -> RedisResult<Socket> {
        let Some(tls) = &self.tls else { return self.log_in(tcp(host, port).await?).await };
        // Most clusters announce IP addresses, while their certificates have the name that is in the
        // URL. A certificate for the address itself will do as well.
        let name = if host.parse::<IpAddr>().is_ok() { &self.address.host } else { host };
        let stream = match tls.connect(name, tcp(host, port).await?).await {
            Err(error) if name != host => {
                tls.connect(host, tcp(host, port).await?).await.or(Err(error))
            }
            stream => stream,
        };
        self.log_in(stream?).await
    }

    async fn log_in(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> RedisResult<Socket> {
        let mut login = RedisConnectionInfo::default().set_db(self.address.database.into());
        if let Some(user) = &self.address.user {
            login = login.set_username(user);
        }
        if let Some(password) = &self.address.password {
            login = login.set_password(password);
        }
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (commands, driver) =
            MultiplexedConnection::new_with_config(&login, stream, config).await?;
        Ok(Socket { commands, _driver: JoinSet::from_iter([driver]) })
    }
}

/// Tries all of the host's addresses at once, so that one that is silent delays no other.
async fn tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let addresses = lookup_host((host, port)).await?;
    let attempts = Vec::from_iter(addresses.map(|address| Box::pin(TcpStream::connect(address))));
    if attempts.is_empty() {
        return Err(io::Error::other(format!("{host} has no address")));
    }
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

struct Tls {
    roots: Arc<RootCertStore>,
    /// The files of our certificate and of its key.
    identity: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    fn new(identity: Option<(PathBuf, PathBuf)>) -> Result<Self, String> {
        let (found, mut roots) = (rustls_native_certs::load_native_certs(), RootCertStore::empty());
        roots.add_parsable_certificates(found.certs);
        if roots.is_empty() {
            let cause = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
            return Err(format!(
                "no root certificate was found{cause}; install the system's, or set SSL_CERT_FILE"
            ));
        }
        let tls = Self { roots: Arc::new(roots), identity };
        tls.config()?;
        Ok(tls)
    }

    /// The server's certificate must be valid for `name`.
    async fn connect(&self, name: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let config = self.config().map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }

    /// Each connection reads our certificate again, so that a renewed one needs no restart.
    fn config(&self) -> Result<ClientConfig, String> {
        let provider = CryptoProvider::get_default().cloned();
        #[expect(
            deprecated,
            reason = "only a default, which a host overrides by installing its own"
        )]
        let provider = provider.unwrap_or_else(|| Arc::new(ring::default_provider()));
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_root_certificates(self.roots.clone());
        let Some((certificate, key)) = &self.identity else {
            return Ok(config.with_no_client_auth());
        };
        let chain = read_pem::<CertificateDer<'_>>("tls_cert_file", certificate)?;
        let key = read_pem::<PrivateKeyDer<'_>>("tls_key_file", key)?.swap_remove(0);
        config
            .with_client_auth_cert(chain, key)
            .map_err(|error| format!("tls_key_file does not go with tls_cert_file: {error}"))
    }
}

/// All of a file's items of one kind. There is at least one.
fn read_pem<T: PemObject>(key: &str, path: &Path) -> Result<Vec<T>, String> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| format!("cannot read {key}, {}: {error}", path.display()))?;
    // The parser's errors quote the file, which may hold a secret key.
    let items = T::pem_slice_iter(text.trim_start_matches('\u{feff}').as_bytes());
    let items = items.collect::<Result<Vec<_>, _>>().ok().filter(|items| !items.is_empty());
    items.ok_or_else(|| {
        format!("{key}, {}, holds nothing of its kind in unencrypted PEM", path.display())
    })
}
