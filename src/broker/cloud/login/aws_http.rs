//! Lets AWS's credential providers send with our client, so that the host's proxy and CAs hold for
//! them too.

use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;

use crate::net;

type AnyError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug)]
struct Connector;

pub fn client() -> SharedHttpClient {
    http_client_fn(|_, _| SharedHttpConnector::new(Connector))
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::new(async { send(request).await.map_err(ConnectorError::io) })
    }
}

async fn send(request: HttpRequest) -> Result<HttpResponse, AnyError> {
    let url = url::Url::parse(request.uri())?;
    let (head, body) = request.try_into_http1x()?.into_parts();
    let mut reply = net::login_client(&url)?
        .request(head.method, url)
        .headers(head.headers)
        .body(body.bytes().unwrap_or_default().to_vec())
        .send()
        .await
        .map_err(reqwest::Error::without_url)?;
    let mut whole = hyper::Response::new(SdkBody::empty());
    *whole.status_mut() = reply.status();
    *whole.headers_mut() = std::mem::take(reply.headers_mut());
    *whole.body_mut() = reply.bytes().await?.into();
    Ok(whole.try_into()?)
}
