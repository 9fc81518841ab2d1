//! Opens a socket to one node and logs in, over TLS if the URL says so.

use std::net::{IpAddr, SocketAddr};

use crate::write_meter::config::StoreAddress;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo,
    RedisFuture, RedisResult,
    aio::MultiplexedConnection,
    io::{AsyncDNSResolver, tcp::TcpSettings},
};

use super::slots::Endpoint;

/// The connection has no timeouts of its own, as those would count this process's delays.
pub(super) async fn connect(
    address: &StoreAddress,
    node: &Endpoint,
) -> RedisResult<MultiplexedConnection> {
    let config =
        || AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let directly = async || connect_to(address, &node.host, node.port, config()).await;
    match node.host.parse() {
        // Most clusters announce IP addresses, while their certificates have the name that is in the
        // URL. A certificate for the address itself will do as well.
        Ok(ip) if address.is_tls && node.host != address.host => {
            let config = config().set_dns_resolver(ResolveTo(ip));
            match connect_to(address, &address.host, node.port, config).await {
                Err(error) if error.is_io_error() => directly().await.or(Err(error)),
                result => result,
            }
        }
        _ => directly().await,
    }
}

/// With TLS, the server's certificate must be valid for `host`.
async fn connect_to(
    address: &StoreAddress,
    host: &str,
    port: u16,
    config: AsyncConnectionConfig,
) -> RedisResult<MultiplexedConnection> {
    let host = host.to_owned();
    let server = match address.is_tls {
        true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        false => ConnectionAddr::Tcp(host, port),
    };
    let mut login = RedisConnectionInfo::default().set_db(address.database.into());
    if let Some(user) = &address.user {
        login = login.set_username(user);
    }
    if let Some(password) = &address.password {
        login = login.set_password(password);
    }
    let tcp = TcpSettings::default().set_nodelay(true);
    let info = server.into_connection_info()?.set_redis_settings(login).set_tcp_settings(tcp);
    Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

/// Resolves any name to one address.
struct ResolveTo(IpAddr);

impl AsyncDNSResolver for ResolveTo {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}
