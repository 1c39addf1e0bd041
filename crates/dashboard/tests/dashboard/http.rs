//! A minimal HTTP client for servers on loopback, which sends exactly the headers that it is given.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// With names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Response {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| &*header.1)
    }
}

/// `request_line` is a method and a path. `Host` is the address, unless `headers` has one.
pub fn send_request(
    address: SocketAddr,
    request_line: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Response {
    let mut request = format!("{request_line} HTTP/1.1\r\nContent-Length: {}\r\n", body.len());
    if !headers.iter().any(|&(name, _)| name == "Host") {
        request += &format!("Host: {address}\r\n");
    }
    request.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(format!("{request}\r\n{body}").as_bytes()).unwrap();

    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let status = lines.next().unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    let parse_header = |line: String| {
        let (name, value) = line.split_once(':').unwrap();
        (name.to_lowercase(), value.trim().to_owned())
    };
    let mut response =
        Response { status, headers: lines.map(parse_header).collect(), body: String::new() };
    let length = response.get_header("content-length").map_or(0, |length| length.parse().unwrap());
    reader.take(length).read_to_string(&mut response.body).unwrap();
    response
}

/// Serves `app` on loopback until the process exits.
pub fn serve_app(app: axum::Router) -> SocketAddr {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || runtime.block_on(axum::serve(listener, app).into_future()));
    address
}
