//! An HTTP server that plays back responses, and keeps the requests.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use dsh_providers::Provider;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Whole,
    /// Closes the connection in the middle of the body.
    Reset,
    /// Sends nothing more.
    Hang,
    /// Sends only comments, for ever.
    Ping,
    /// Doesn't even send the status.
    Mute,
}

#[derive(Clone)]
pub struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    piece: usize,
    end: End,
}

impl Response {
    pub fn events(body: impl Into<Vec<u8>>) -> Self {
        Self::status(200, body).header("content-type", "text/event-stream")
    }

    pub fn status(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: String::new(),
            body: body.into(),
            piece: usize::MAX,
            end: End::Whole,
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    /// Sends HTTP chunks of this size. The client hands on each chunk alone, however they arrive.
    pub fn in_pieces(self, piece: usize) -> Self {
        Self { piece, ..self }
    }

    pub fn then(self, end: End) -> Self {
        Self { end, ..self }
    }
}

#[derive(Clone)]
pub struct Received {
    /// The request line and the headers.
    pub head: String,
    pub body: String,
    pub connection: usize,
}

impl Received {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

#[derive(Default)]
struct Shared {
    responses: Mutex<VecDeque<Response>>,
    received: Mutex<Vec<Received>>,
    hung_up: Notify,
}

pub struct Server {
    pub url: String,
    shared: Arc<Shared>,
}

impl Server {
    pub async fn start(responses: impl IntoIterator<Item = Response>) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), responses)
    }

    pub fn on(listener: TcpListener, responses: impl IntoIterator<Item = Response>) -> Self {
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let shared = Arc::new(Shared::default());
        shared.responses.lock().extend(responses);
        let served = shared.clone();
        tokio::spawn(async move {
            for connection in 0.. {
                let (socket, shared) = (listener.accept().await.unwrap().0, served.clone());
                tokio::spawn(async move {
                    serve(socket, connection, &shared).await.ok();
                    shared.hung_up.notify_one();
                });
            }
        });
        Self { url, shared }
    }

    pub fn provider(&self) -> Provider {
        Provider::compatible("test", &self.url).api_key(crate::KEY)
    }

    pub fn received(&self) -> Vec<Received> {
        self.shared.received.lock().clone()
    }

    pub async fn hung_up(&self) {
        self.shared.hung_up.notified().await;
    }
}

async fn serve(socket: TcpStream, connection: usize, shared: &Shared) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    let mut socket = BufReader::new(socket);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if socket.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.expect("a request has a length").parse().unwrap()];
        socket.read_exact(&mut body).await?;
        let body = String::from_utf8(body).unwrap();
        shared.received.lock().push(Received { head, body, connection });

        let response = shared.responses.lock().pop_front().expect("a response is left");
        let Response { status, headers, body, piece, end } = response;
        let mut out = format!("HTTP/1.1 {status} X\r\n{headers}transfer-encoding: chunked\r\n\r\n")
            .into_bytes();
        for piece in body.chunks(piece) {
            out.extend([format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat());
        }
        match end {
            End::Whole => out.extend(b"0\r\n\r\n"),
            End::Mute => out.clear(),
            End::Reset | End::Hang | End::Ping => {}
        }
        socket.write_all(&out).await?;
        match end {
            End::Reset => return Ok(()),
            End::Ping => loop {
                socket.write_all(b"4\r\n:a\n\n\r\n").await?;
                tokio::time::sleep(Duration::from_millis(5)).await;
            },
            End::Whole | End::Hang | End::Mute => {}
        }
    }
}
