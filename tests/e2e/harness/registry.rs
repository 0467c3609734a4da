//! A registry that hands out tokens, as hosted ones do, and that can be made to misbehave.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// `tester:not-a-real-password`, as Docker stores it.
pub const LOGIN: &str = "dGVzdGVyOm5vdC1hLXJlYWwtcGFzc3dvcmQ=";

#[derive(Default)]
pub struct Stock {
    /// By digest or by tag.
    pub served: HashMap<String, Vec<u8>>,
    /// How many bytes of a layer are sent before the connection is cut, for each of the next requests.
    pub cuts: Vec<usize>,
    /// Each request for a layer, as the byte that it starts at.
    pub starts: Vec<usize>,
    /// Whether the server that it redirects to was ever sent a login or a token.
    pub has_leaked: bool,
}

pub struct Registry {
    pub address: String,
    stock: Arc<Mutex<Stock>>,
}

pub fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

impl Registry {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners
            .each_ref()
            .map(|listener| listener.local_addr().unwrap().to_string());
        let stock = Arc::<Mutex<Stock>>::default();
        for listener in listeners {
            let (stock, addresses) = (Arc::clone(&stock), addresses.clone());
            std::thread::spawn(move || {
                for client in listener.incoming().flatten() {
                    let _ = answer(client, &addresses, &mut stock.lock().unwrap());
                }
            });
        }
        let [address, _] = addresses;
        Self { address, stock }
    }

    pub fn stock(&self) -> MutexGuard<'_, Stock> {
        self.stock.lock().unwrap()
    }

    /// Returns its descriptor.
    pub fn add(&self, kind: &str, content: Vec<u8>) -> Value {
        let descriptor =
            json!({"mediaType": kind, "digest": digest_of(&content), "size": content.len()});
        self.stock().served.insert(digest_of(&content), content);
        descriptor
    }
}

fn answer(
    client: TcpStream,
    [own, storage]: &[String; 2],
    stock: &mut Stock,
) -> std::io::Result<()> {
    let is_storage = client.local_addr()?.to_string() == *storage;
    let mut reader = BufReader::new(&client);
    // The client tries TLS first.
    if !reader.fill_buf()?.starts_with(b"GET") {
        return Ok(());
    }
    let head: Vec<_> = reader
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        head.iter()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    };
    let reply = |status: &str, body: &[u8], sent: usize| {
        write!(
            &client,
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        )?;
        (&client).write_all(&body[..sent.min(body.len())])
    };
    let path = head[0].split(' ').nth(1).unwrap();
    let name = path.rsplit('/').next().unwrap();
    if is_storage {
        stock.has_leaked |= header("authorization").is_some();
    } else if path.starts_with("/token?scope=repository%3Atools%3Apull&service=tests") {
        return match header("authorization") == Some(&format!("Basic {LOGIN}")) {
            true => reply("200 OK", br#"{"token": "granted"}"#, usize::MAX),
            false => reply("401 Unauthorized", b"", 0),
        };
    } else if header("authorization") != Some("Bearer granted") {
        let challenge =
            format!("www-authenticate: Bearer realm=\"http://{own}/token\",service=\"tests\"");
        return reply(&format!("401 Unauthorized\r\n{challenge}"), b"", 0);
    } else if path.contains("/blobs/") {
        return reply(
            &format!("307 Temporary Redirect\r\nlocation: http://{storage}/{name}"),
            b"",
            0,
        );
    }
    let Some(body) = stock.served.get(name) else {
        return reply(
            "404 Not Found",
            br#"{"errors": [{"message": "manifest unknown"}]}"#,
            usize::MAX,
        );
    };
    if body.starts_with(b"{") {
        return reply("200 OK", body, usize::MAX);
    }
    let start = header("range").map_or(0, |range| {
        range["bytes=".len()..range.len() - 1].parse().unwrap()
    });
    stock.starts.push(start);
    let status = if start == 0 {
        "200 OK"
    } else {
        "206 Partial Content"
    };
    reply(
        status,
        &body[start..],
        stock.cuts.pop().unwrap_or(usize::MAX),
    )
}
