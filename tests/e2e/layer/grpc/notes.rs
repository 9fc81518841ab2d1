//! The service `notes.Notes` and its client. Its messages are plain bytes, so it needs no `protoc`.

use std::net::SocketAddr;

use axum::{Router, routing::any};
use bytes::{Buf, BufMut, Bytes};
use didbot_serve::write_meter::Spent;
use futures_util::{Stream, StreamExt};
use tonic::{
    Request, Response, Status, Streaming, client,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    server,
    service::Routes,
    transport::Endpoint,
};
use tower::{ServiceExt, service_fn};

/// `Add` echoes a note. `Import` takes a stream of notes, and settles for their number. `Watch`
/// echoes each note of a stream as it comes.
pub fn routes() -> Routes {
    let add = service_fn(async |note: Request<Bytes>| Ok(Response::new(note.into_inner())));
    let import = service_fn(async |notes: Request<Streaming<Bytes>>| {
        let count = notes.into_inner().count().await;
        let mut response = Response::new(Bytes::new());
        response.extensions_mut().insert(Spent::ops(count));
        Ok(response)
    });
    let watch =
        service_fn(async |notes: Request<Streaming<Bytes>>| Ok(Response::new(notes.into_inner())));

    type Http = axum::extract::Request;
    let grpc = || server::Grpc::new(Plain);
    let add = move |request: Http| async move { grpc().unary(add, request).await };
    let import = move |request: Http| async move { grpc().client_streaming(import, request).await };
    let watch = move |request: Http| async move { grpc().streaming(watch, request).await };
    // Like the code that tonic generates, it looks only at the path.
    Router::new()
        .route("/notes.Notes/Add", any(add))
        .route("/notes.Notes/Import", any(import))
        .route("/notes.Notes/Watch", any(watch))
        .into()
}

pub struct Client {
    pub address: SocketAddr,
    pub key: &'static str,
    pub http_method: http::Method,
}

impl Client {
    /// On the wire, every kind of method is a stream each way.
    pub async fn call(
        &self,
        method: &str,
        notes: impl Stream<Item = Bytes> + Send + 'static,
    ) -> Result<Streaming<Bytes>, Status> {
        let endpoint = Endpoint::from_shared(format!("http://{}", self.address)).unwrap();
        let channel = endpoint.connect().await.unwrap().map_request(|mut it: http::Request<_>| {
            *it.method_mut() = self.http_method.clone();
            it
        });
        let mut grpc = client::Grpc::new(channel);
        grpc.ready().await.unwrap();
        let mut request = Request::new(notes);
        request.metadata_mut().insert("x-api-key", self.key.parse().unwrap());
        let path = format!("/notes.Notes/{method}").parse().unwrap();
        Ok(grpc.streaming(request, path, Plain).await?.into_inner())
    }
}

struct Plain;

impl Codec for Plain {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Plain {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, note: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(note);
        Ok(())
    }
}

impl Decoder for Plain {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
